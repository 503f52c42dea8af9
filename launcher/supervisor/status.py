"""What `status` shows of a run whose state is known: its step, time left, failure and attempts."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from launcher.errors import UserError
from launcher.runs.changes import Change, read_changes
from launcher.runs.deliveries import logger_errors
from launcher.runs.directory import Run
from launcher.runs.goodput import TimeSpent, seconds_per_step, time_spent
from launcher.runs.history import Attempt, History
from launcher.runs.protocol import Failure
from launcher.supervisor.advice import note_on_loss, what_would_help
from launcher.supervisor.states import State

_FAILURE_KEYS = ("message", "rank", "node", "step", "traceback")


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
        """The state, or `suspended`. Programs get `running` for that, since they take an unknown state for an end."""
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
        """Whether the run counts steps, which a command need not do."""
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
        """The running time that is left, with validations and saves. None until the pace can be told."""
        if self.is_suspended or not (self.is_live and self.total_steps):
            return None
        pace = seconds_per_step(self.history)
        return None if pace is None else max(0, self.total_steps - self.step) * pace

    @property
    def failure(self) -> Failure | None:
        """The most recent failure, even if the run has recovered from it."""
        return next((attempt.failure for attempt in reversed(self.history.attempts) if attempt.failure), None)

    @cached_property
    def time(self) -> TimeSpent:
        return time_spent(self.history, self.step)

    @property
    def advice(self) -> str | None:
        """None for a failed run, whose failure matters more."""
        return None if self.state == "failed" else what_would_help(self.history, self.time)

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
        """Why an attempt ended, or None for the one that is running."""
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
