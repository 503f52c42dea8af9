"""Works out a run's state from its own records, and from the process table for what they leave open."""

import os
import time
from typing import Literal

from launcher.runs.directory import Run
from launcher.runs.heartbeat import last_beat
from launcher.runs.history import Attempt, History, Submission

State = Literal["pending", "running", "stopped", "cancelled", "failed", "completed", "pruned"]
Finding = tuple[State, str | None]  # with a detail for people

# A process on another machine cannot be asked, so it counts as gone after this long without a sign of life.
SILENCE_SECONDS = 300

# The state that a run is left in by its last attempt's action.
FINAL_STATES: dict[str | None, State] = {
    "finish": "completed",
    "fail": "failed",
    "cancel": "cancelled",
    "stop": "stopped",
    "prune": "pruned",
}


def last_attempt(history: History) -> Attempt | None:
    """The last attempt of the latest submission, if that has had one."""
    attempts = history.attempts
    return attempts[-1] if attempts and attempts[-1].submission == history.submissions[-1].number else None


def awaits_start(history: History) -> bool:
    attempt = last_attempt(history)
    return attempt is None or attempt.action == "requeue"


def recorded_state(history: History) -> Finding | None:
    """The state that the run's own records give, or None if they leave it open."""
    if not history.submissions:
        return "stopped", "never started"
    attempt = last_attempt(history)
    if attempt and attempt.action in FINAL_STATES:
        return FINAL_STATES[attempt.action], attempt.note
    submission = history.submissions[-1]
    if attempt is None and submission.backend == "local" and (submission.cancelled or submission.withdrawn):
        return "cancelled" if submission.cancelled else "stopped", "before it started"
    if submission.pack and submission.cancelled and awaits_start(history):  # its job stays, for the other runs
        return "cancelled", None
    return None


def state_as_copy(run: Run, history: History) -> Finding | None:
    """`stopped` for a copy of a live run, whose records name the original's job and processes. Otherwise None."""
    original = history.submissions[-1].path
    if not original or not os.path.exists(original):  # it has moved, or this host mounts it elsewhere
        return None
    if os.path.samefile(original, run.path):
        return None
    return "stopped", f"it is a copy of {original}"


def state_by_process(run: Run, history: History) -> Finding:
    """The state of a submission that has no job, by whether its process lives."""
    if process_is_alive(run, history.submissions[-1]):
        return "pending" if awaits_start(history) else "running", None
    return state_when_gone(history)


def state_when_gone(history: History) -> Finding:
    """The state of a submission whose processes have ended without recording it."""
    attempt = last_attempt(history)
    if attempt and attempt.reason == "pruned":
        return "pruned", None
    if history.submissions[-1].cancelled or (attempt and attempt.reason == "cancelled"):
        return "cancelled", None
    return "failed" if attempt and attempt.failure else "stopped", "its processes are gone"


def process_is_alive(run: Run, submission: Submission) -> bool:
    if submission.pid and submission.host == os.uname().nodename:
        from launcher.supervisor.processes import is_alive  # psutil is slow to import

        return is_alive(submission.pid, submission.process_start)
    return seen_lately(run, submission)


def seen_lately(run: Run, submission: Submission) -> bool:
    return time.time() - max(last_beat(run), submission.time) < SILENCE_SECONDS
