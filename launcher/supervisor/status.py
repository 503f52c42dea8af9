"""A run's state, from its own records, and from the process table for what they leave open."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from launcher.errors import UserError
from launcher.runs.changes import Change, read_changes
from launcher.runs.deliveries import logger_errors
from launcher.runs.directory import Run
from launcher.runs.goodput import TimeSpent, time_spent
from launcher.runs.heartbeat import last_beat
from launcher.runs.history import Attempt, History, Submission
from launcher.runs.protocol import Failure
from launcher.supervisor.advice import note_on_loss, what_would_help

State = Literal["pending", "running", "stopped", "cancelled", "failed", "completed"]
Finding = tuple[State, str | None]  # with a detail for people

# A process on another machine cannot be asked, so it counts as gone after this long without a sign of life.
SILENCE_SECONDS = 300

_FAILURE_KEYS = ("message", "rank", "node", "step", "traceback")
FINAL_STATES: dict[str | None, State] = {
    "finish": "completed",
    "fail": "failed",
    "cancel": "cancelled",
    "stop": "stopped",
}


@dataclass(frozen=True)
class Status:
    run: Run
    history: History
    state: State
    detail: str | None = None
    is_in_queue: bool = False  # whether the scheduler here lists a job that is known to be this run's
    is_suspended: bool = False  # a running one, which the scheduler has paused

    @property
    def state_for_people(self) -> str:
        """Programs see `running` for a suspended run, since they take any state that is new to them for an end."""
        return "suspended" if self.is_suspended else self.state

    @property
    def is_live(self) -> bool:
        return self.state in ("pending", "running")

    @property
    def can_resume(self) -> bool:
        """Whether `resume` may help. After bad input it is the error's own message that says what to do."""
        return self.state != "completed" and not (
            self.state == "failed" and self.failure and self.failure.kind == "error"
        )

    @property
    def has_steps(self) -> bool:
        """A command need not report any."""
        if self.history.attempts:
            return self.time.has_steps
        with suppress(UserError):  # one run of a newer format must not spoil the list of all
            return bool(self.total_steps) or not self.run.config_values().get("command")
        return False

    @property
    def job_id(self) -> str | None:
        return self.history.submissions[-1].job_id if self.history.submissions else None

    @cached_property
    def latest(self) -> Attempt | None:
        """The last attempt that got as far as training."""
        return next((attempt for attempt in reversed(self.history.attempts) if attempt.end_step is not None), None)

    @property
    def step(self) -> int:
        """While it runs, the step that it is at; otherwise the step that it would go on from."""
        if self.latest is None:
            return 0 if self.history.submissions else max(self.run.checkpoint_steps(), default=0)
        is_running = self.state == "running" and not self.latest.action
        # A script that has left its loop by `break` completes without a last save.
        return (self.latest.end_step if is_running or self.state == "completed" else self.latest.saved_step) or 0

    @property
    def total_steps(self) -> int | None:
        submission = self.history.submissions[-1] if self.history.submissions else None
        if self.latest and submission and (self.latest.submission == submission.number or not submission.total_steps):
            return self.latest.total_steps
        return submission.total_steps if submission else None

    @property
    def metrics(self) -> dict[str, float | None]:
        return self.latest.metrics if self.latest else {}

    @property
    def eta_seconds(self) -> float | None:
        """Of running time, at the pace of the latest attempt, with its validations and saves."""
        attempt = self.latest
        if self.is_suspended or not (self.is_live and attempt and self.total_steps):
            return None
        steps = (attempt.end_step or 0) - (attempt.start_step or 0)
        seconds = sum(seconds for phase, seconds in attempt.seconds.items() if phase != "start-up")
        return (self.total_steps - self.step) * seconds / steps if steps else None

    @property
    def failure(self) -> Failure | None:
        """The most recent one, even if the run has recovered from it."""
        return next((attempt.failure for attempt in reversed(self.history.attempts) if attempt.failure), None)

    @cached_property
    def time(self) -> TimeSpent:
        return time_spent(self.history, self.step)

    @property
    def advice(self) -> str | None:
        return what_would_help(self.history, self.time)

    @property
    def changes(self) -> list[Change]:
        with suppress(UserError):  # one run of a newer format must not spoil the list of all
            return read_changes(self.run, self.history)
        return []

    def _is_running(self, attempt: Attempt) -> bool:
        return self.state == "running" and attempt is self.history.attempts[-1] and attempt.action is None

    def _lost_steps(self) -> list[int]:
        """For each attempt, the steps that it finished beyond the one that the run went on from, or would."""
        lost, next_start = [], None
        for attempt in reversed(self.history.attempts):
            if attempt.end_step is None or attempt.action == "finish" or self._is_running(attempt):
                lost.append(0)
            else:
                kept = (attempt.saved_step or 0) if next_start is None else next_start
                lost.append(max(0, attempt.end_step - kept))
            next_start = next_start if attempt.start_step is None else attempt.start_step
        return lost[::-1]

    def reason_for(self, attempt: Attempt) -> str | None:
        """None for the attempt that is running."""
        if attempt.reason or self._is_running(attempt):
            return attempt.reason
        if attempt.failure and attempt.failure.kind != "peer":
            return attempt.failure.kind
        # When a job comes back and nobody recorded why it left, its first node went down with the supervisor.
        came_back = self.history.attempts_of(attempt.submission)[-1] is not attempt or self.state == "pending"
        return "node_failure" if attempt.job_id and came_back else "lost"

    def as_dict(self) -> dict[str, Any]:
        attempts, saved = [], 0
        for attempt, lost in zip(self.history.attempts, self._lost_steps(), strict=True):
            on_nodes = attempt.lost_nodes and f"SLURM lost {attempt.lost_nodes}"
            on_loss = None if self._is_running(attempt) else note_on_loss(attempt, lost)
            start, end = (saved, saved) if attempt.start_step is None else (attempt.start_step, attempt.end_step)
            saved = saved if attempt.saved_step is None else attempt.saved_step
            attempts.append(
                {
                    "start_step": start,
                    "end_step": end,
                    "saved_step": saved,
                    "lost_steps": lost,
                    "reason": self.reason_for(attempt),
                    "notes": [*attempt.remarks, *filter(None, [on_nodes, attempt.note, on_loss])],
                    "failure": attempt.failure and {key: getattr(attempt.failure, key) for key in _FAILURE_KEYS},
                    **{key: getattr(attempt, key) for key in ("job_id", "nodes", "ranks", "start_time", "end_time")},
                }
            )
        return {
            "run": str(self.run.path),
            **{
                key: getattr(self, key)
                for key in ("state", "detail", "step", "total_steps", "job_id", "eta_seconds", "metrics")
            },
            "suspended": self.is_suspended,
            "goodput": self.time.goodput,
            "advice": self.advice,
            "seconds": {**self.time.seconds, "queued": self.time.queued},
            "changes": [change._asdict() for change in self.changes],
            "logger_errors": logger_errors(self.run),
            "attempts": attempts,
        }


def last_attempt(history: History) -> Attempt | None:
    """Of the latest submission."""
    attempts = history.attempts
    return attempts[-1] if attempts and attempts[-1].submission == history.submissions[-1].number else None


def awaits_start(history: History) -> bool:
    attempt = last_attempt(history)
    return attempt is None or attempt.action == "requeue"


def recorded_state(history: History) -> Finding | None:
    """None if the records leave it open."""
    if not history.submissions:
        return "stopped", "never started"
    attempt = last_attempt(history)
    if attempt and attempt.action in FINAL_STATES:
        return FINAL_STATES[attempt.action], attempt.note
    submission = history.submissions[-1]
    if attempt is None and submission.backend == "local" and (submission.cancelled or submission.withdrawn):
        return "cancelled" if submission.cancelled else "stopped", "before it started"
    return None


def state_as_copy(run: Run, history: History) -> Finding | None:
    """For a copy of a live run, whose records name the original's job and processes."""
    submission = history.submissions[-1]
    # The first release recorded only the log, which is in the slurm/ folder of the run or of its sweep.
    original = submission.path or (submission.log and os.path.dirname(os.path.dirname(submission.log)))
    if not original or not os.path.exists(original):  # it has moved, or this host mounts it elsewhere
        return None
    if any(
        os.path.samefile(original, path) for path in ([run.path] if submission.path else [run.path, run.path.parent])
    ):
        return None
    return "stopped", f"it is a copy of {original}"


def state_by_process(run: Run, history: History) -> Finding:
    """For a submission that no scheduler holds."""
    if process_is_alive(run, history.submissions[-1]):
        return "pending" if awaits_start(history) else "running", None
    return state_when_gone(history)


def state_when_gone(history: History) -> Finding:
    """For a submission whose processes have ended without recording it."""
    attempt = last_attempt(history)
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
