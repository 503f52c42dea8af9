"""`--after`. The awaited runs' own records decide, since a job's end or id says little about its run.

On SLURM, a dependency only wakes the waiting job for a look. If it is too early, the job goes back into the queue.

Where there is no job to depend on, it looks ever more seldom, down to once an hour.
"""

import logging
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from launcher.config.durations import to_seconds
from launcher.errors import UserError
from launcher.runs.directory import Run
from launcher.runs.heartbeat import Heartbeat
from launcher.runs.history import History, read_history
from launcher.runs.protocol import Failure
from launcher.runs.waits import Wait, end_wait, read_wait
from launcher.slurm.allocation import SlurmAllocation
from launcher.slurm.status import CachedQueue, Queue, ask_slurm, statuses
from launcher.supervisor.allocation import RequeueFailed
from launcher.supervisor.attempts import OpenAttempt
from launcher.supervisor.status import Status

POLL_SECONDS = 1.0
PATIENCE_HOURS = 24  # for a run that nobody resumes
# Between a job's looks at a run that has no job to depend on. Below the first, SLURM's own pause after a requeue does.
MIN_PAUSE_SECONDS, MAX_PAUSE_SECONDS = 300, 3600

log = logging.getLogger(__name__)


class Dependencies(NamedTuple):
    unfinished: list[Status]
    seconds: float  # since the wait began, or one of them last stopped

    @property
    def dependency(self) -> str | None:
        """For sbatch: the end of the jobs that they have now."""
        queued = [each for each in self.unfinished if each.is_live and each.is_in_queue]
        ids = [str(each.job_id) for each in queued if each.history.submissions[-1].backend == "slurm"]
        if len(ids) > 1:  # a sweep's
            ids = sorted({job_id.partition("_")[0] for job_id in ids})
        return ":".join(["afterany", *ids]) if ids else None


def look(wait: Wait, since: float, ask: Callable[[Sequence[History]], Queue] = ask_slurm) -> Dependencies:
    """Raises `UserError` if waiting is of no use."""
    for run in wait.runs:
        if not run.exists() or run.identity() != wait.identities[str(run.path)]:
            raise UserError(f"--after: {run.path} has been moved, deleted or replaced. Submit this run anew.")
    done = ("completed", "pruned") if wait.is_for_sweep else ("completed",)
    unfinished = [status for status in statuses(wait.runs, ask) if status.state not in done]
    for status in unfinished:
        if status.state == "pruned":
            raise UserError(f"--after: {status.run.path} was pruned. Resume it first, and then this run.")
        if status.state == "failed":
            why = status.failure.first_line if status.failure else status.detail
            raise UserError(f"--after: {status.run.path} has failed ({why}). Resume it first, and then this run.")
    stops = [attempt.end_time for status in unfinished if not status.is_live for attempt in status.history.attempts]
    seconds = time.time() - max([since, *stops])
    if unfinished and not any(status.is_live for status in unfinished) and seconds > 3600 * PATIENCE_HOURS:
        raise UserError(
            f"--after: {unfinished[0].run.path} has been {unfinished[0].state} for {PATIENCE_HOURS} hours. "
            "Resume it first, and then this run."
        )
    return Dependencies(unfinished, seconds)


def wait_here(run: Run, submission: int) -> bool:
    """Returns whether the run may start. If not, it has been cancelled or deleted, or has recorded its failure."""
    if (wait := read_wait(run)) is None:
        return True
    since, ask = time.time(), CachedQueue()
    heartbeat = Heartbeat(run, to_seconds(run.config().recovery.hang_timeout))  # for `status` on another host
    try:
        while look(wait, since, ask).unfinished:
            if run.cancel_mark(submission).exists() or not run.wait_file.exists():
                return False
            heartbeat.beat()
            time.sleep(POLL_SECONDS)
        end_wait(run, wait, submission)
    except UserError as error:
        OpenAttempt(run, submission, 0, None, True).close(failure=Failure("error", str(error)))
        return False
    return True


def wait_in_the_queue(run: Run, submission: int, allocation: SlurmAllocation) -> bool:
    """Returns whether the run may start. If not, its job is back in the queue, or it has recorded its end."""
    if (wait := read_wait(run)) is None:
        return True
    try:
        awaited = look(wait, since=read_history(run).submissions[-1].time)
        if not awaited.unfinished:
            end_wait(run, wait, submission)
            return True
        log.info("%s is %s, so this job goes on waiting.", wait.name, awaited.unfinished[0].state)
        if (notice := allocation.notice()).cause != "cancelled":  # a requeue would bring it back to life
            pause = min(awaited.seconds / 4, MAX_PAUSE_SECONDS)
            if not notice.requeued:
                allocation.requeue()
            allocation.put_off(awaited.dependency, int(pause) if pause > MIN_PAUSE_SECONDS else None)
            return False
        failure = None
    except RequeueFailed as error:
        failure = Failure("error", f"--after: {wait.name} has not completed, and {error}. Resume this run.")
    except UserError as error:
        failure = Failure("error", str(error))
    OpenAttempt(run, submission, 0, allocation, True).close(failure=failure)
    return False
