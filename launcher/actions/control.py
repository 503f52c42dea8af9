"""Looks at runs, and cancels them."""

import os
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from launcher.runs.directory import Run, is_sweep
from launcher.runs.disk import disk_use
from launcher.runs.finding import find_runs, locate
from launcher.runs.history import read_history
from launcher.slurm import commands
from launcher.slurm.status import statuses
from launcher.supervisor.processes import is_alive
from launcher.supervisor.states import recorded_state
from launcher.supervisor.status import Status


def status(run: str | Path) -> Any:
    """What `launcher status RUN --json` prints: a dict, or for a sweep a list of them."""
    found = statuses(find_runs(run))
    if is_sweep(locate(run)):
        return [each.as_dict() for each in found]
    return found[0].as_dict() | {"disk": disk_use(found[0].run)._asdict()}


def cancel(run: str | Path, *more: str | Path) -> None:
    """Tells runs, or all the runs of sweeps, to save and stop. It returns before they have."""
    cancel_live(statuses_of([run, *more]))


def statuses_of(names: Sequence[str | Path]) -> list[Status]:
    """It raises for a wrong name before anything is done to the others."""
    return statuses(list(dict.fromkeys(run for name in names for run in find_runs(name))))


def cancel_live(found: list[Status]) -> list[Status]:
    """Returns those that were live."""
    live = [each for each in found if each.is_live]
    unlisted = [each.job_id for each in live if each.job_id and not each.is_in_queue and each.state == "pending"]
    commands.list_queue(unlisted)  # raises if SLURM does not answer; a waiting job has nobody to see a mark
    jobs, markers = {}, []
    for each in live:
        submission = each.history.submissions[-1]
        # The supervisor looks for this file, or rank 0 where there is none. It also settles a race with a requeue.
        markers.append(each.run.cancel_mark(submission.number))
        markers[-1].touch()
        here = submission.backend == "external" and submission.host == os.uname().nodename and each.state == "running"
        if here and submission.pid:
            if is_alive(submission.pid, submission.process_start):
                os.kill(submission.pid, signal.SIGTERM)  # the allocation may be the user's shell, so it is left alone
        elif submission.job_id and each.is_in_queue and not each.is_suspended:  # scancel would kill that unsaved
            jobs[submission.job_id] = each
    try:
        if unneeded := [job_id for job_id, each in jobs.items() if not _is_needed_by_pack(each)]:
            commands.call("scancel", *unneeded)
    except commands.SlurmError:
        for marker in markers:
            marker.unlink()
        raise
    return live


def _is_needed_by_pack(status: Status) -> bool:
    """Whether its job has another run to go on with."""
    for name in status.history.submissions[-1].pack:
        history = read_history(Run(status.run.path.with_name(name)))
        last = None if recorded_state(history) else history.submissions[-1]
        if last and last.job_id == status.job_id and not last.cancelled:
            return True
    return False
