"""A run's state, with SLURM's queue asked about what the run's own records leave open."""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from launcher.errors import UserError
from launcher.runs.directory import Run
from launcher.runs.heartbeat import MAX_BEAT_SECONDS, last_beat
from launcher.runs.history import History, read_history
from launcher.runs.waits import Wait, read_wait
from launcher.slurm.commands import ENDED, WAITING, NoSlurm, QueueEntry, SlurmError, list_queue
from launcher.supervisor.states import (
    Finding,
    State,
    awaits_start,
    last_attempt,
    process_is_alive,
    recorded_state,
    seen_lately,
    state_as_copy,
    state_by_process,
    state_when_gone,
)
from launcher.supervisor.status import Status

Queue = dict[str, QueueEntry] | SlurmError  # or why it could not be listed

# Between two questions about runs whose own records stay the same. All of a site's users share the controller.
MIN_ASK_SECONDS, MAX_ASK_SECONDS = 2.0, 30.0

_WAITING_FOR = {
    "None": "about to start",
    "BeginTime": "BeginTime: SLURM holds a requeued job back for a short while",
    "Resources": "Resources: waiting for free nodes",
    "Priority": "Priority: other jobs are ahead",
    "JobArrayTaskLimit": "JobArrayTaskLimit: slurm.max_parallel runs are already running",
}


def ask_slurm(histories: Sequence[History]) -> Queue:
    submissions = [history.submissions[-1] for history in histories]
    job_ids = [submission.job_id for submission in submissions if submission.job_id]
    try:
        return list_queue(job_ids, are_mine=all(each.uid == os.getuid() for each in submissions if each.job_id))
    except SlurmError as error:
        return error


class CachedQueue:
    """For a loop that watches runs: it asks SLURM again when their records change, and otherwise ever more seldom."""

    def __init__(self) -> None:
        self._queue: Queue = {}
        self._records: object = None
        self._pause, self._next_time = MIN_ASK_SECONDS, 0.0

    def __call__(self, histories: Sequence[History]) -> Queue:
        records = [(each.submissions[-1], [(one.reason, one.action) for one in each.attempts]) for each in histories]
        if records != self._records or time.monotonic() >= self._next_time:
            self._pause = MIN_ASK_SECONDS if records != self._records else min(2 * self._pause, MAX_ASK_SECONDS)
            self._queue, self._records = ask_slurm(histories), records
            self._next_time = time.monotonic() + self._pause
        return self._queue


def statuses(runs: Sequence[Run], ask: Callable[[Sequence[History]], Queue] = ask_slurm) -> list[Status]:
    """With at most one call to the scheduler."""
    histories = [read_history(run) for run in runs]
    queue = ask([history for history in histories if not recorded_state(history)])
    waits: dict[str, str | None] = {}
    results = []
    for run, history in zip(runs, histories, strict=True):
        status = _status(run, history, queue)
        if not status.is_live and not recorded_state(history):
            status = _status(run, read_history(run), queue)  # it may have ended properly between the two looks
        results.append(_with_wait(status, waits) if status.is_live and not last_attempt(history) else status)
    return results


def _with_wait(status: Status, details: dict[str, str | None]) -> Status:
    """`details` are those found so far, by what is waited for."""
    try:
        wait = read_wait(status.run)
    except UserError:  # it has just ended
        return status
    if wait and wait.folder not in details:
        details[wait.folder] = _describe_wait(wait)
    return replace(status, state="pending", detail=detail) if wait and (detail := details[wait.folder]) else status


def _describe_wait(wait: Wait) -> str | None:
    """By the awaited runs' own records, which spares a second call to the scheduler. None once they have completed."""
    states = {recorded[0] if (recorded := recorded_state(read_history(run))) else "live" for run in wait.runs}
    for state, words in (("failed", "has failed"), ("cancelled", "is cancelled"), ("stopped", "has stopped")):
        if state in states:
            return f"waiting for {wait.name}, which {words}"
    return f"waiting for {wait.name} to complete" if "live" in states else None


def status_of(run: Run) -> Status:
    return statuses([run])[0]


def await_end(run: Run) -> Status:
    ask = CachedQueue()
    while (status := statuses([run], ask)[0]).is_live:
        time.sleep(0.5)
    return status


def _status(run: Run, history: History, queue: Queue) -> Status:
    if recorded := recorded_state(history) or state_as_copy(run, history):
        return Status(run, history, *recorded)
    if (job_id := history.submissions[-1].job_id) is None:
        return Status(run, history, *state_by_process(run, history))
    if isinstance(queue, SlurmError):
        return Status(run, history, *_state_without_queue(run, history, queue))
    entry = queue.get(job_id)
    if entry and not _is_own(entry, history):
        entry = None
    if entry and entry.state == "SUSPENDED":
        then = "; it is cancelled, and saves once it may go on" if history.submissions[-1].cancelled else ""
        return Status(run, history, "running", f"SLURM has paused its job{then}", is_in_queue=True, is_suspended=True)
    state, detail = _live_state(run, history, entry) or _ended_state(history, entry)
    return Status(run, history, state, detail, is_in_queue=entry is not None)


def _is_own(entry: QueueEntry, history: History) -> bool:
    """Job ids are used again, and each cluster counts for itself."""
    submission, attempt = history.submissions[-1], last_attempt(history)
    if submission.log:  # the script lies beside it. A site's sbatch may move that, and a user may set the comment
        marks = [submission.comment, os.path.dirname(submission.log) + os.sep]
        return any(mark and mark in entry.marks for mark in marks)
    return attempt is None or attempt.job_script is None or attempt.job_script.partition(" ")[0] in entry.marks


def _state_without_queue(run: Run, history: History, error: SlurmError) -> Finding:
    # A folder that was copied to a machine without SLURM must not stay live for ever.
    if isinstance(error, NoSlurm) and not seen_lately(run, history.submissions[-1]):
        return "stopped", "silent, and there is no SLURM here to ask"
    state: State = "pending" if awaits_start(history) else "running"
    return state, f"by its own records; {error}"


def _live_state(run: Run, history: History, entry: QueueEntry | None) -> Finding | None:
    submission, attempt = history.submissions[-1], last_attempt(history)
    if entry is None:
        if attempt and attempt.reason is None and time.time() - last_beat(run) < 2 * MAX_BEAT_SECONDS:
            return "running", "by its own records; squeue does not list its job, which may be on another cluster"
        return None
    if entry.state in ENDED:
        return None
    if entry.state in WAITING:
        return "pending", _WAITING_FOR.get(entry.reason, entry.reason)
    if entry.state == "COMPLETING" and awaits_start(history):
        return "pending", "its job is ending"
    if submission.backend == "slurm" or awaits_start(history) or process_is_alive(run, submission):
        return "running", "saving and leaving" if entry.state == "COMPLETING" else None
    return None  # the user's own allocation has outlived the ranks


def _ended_state(history: History, entry: QueueEntry | None) -> Finding:
    submission, gone = history.submissions[-1], state_when_gone(history)
    if entry and entry.state == "CANCELLED":
        return "cancelled", None
    if gone[0] == "cancelled" or not awaits_start(history):
        return gone
    if last_attempt(history) is None and submission.log and os.path.exists(submission.log):
        return "failed", f"its batch script ended before any rank started; see {submission.log}"
    if entry:
        return "failed", f"SLURM ended its job as {entry.state}; see {submission.log}"
    return (
        "cancelled",
        "its job left the queue unstarted; if nobody cancelled it, check that the nodes see the run directory",
    )
