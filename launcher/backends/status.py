"""A run's state: its own records first, and the scheduler or the process table only for what they leave open."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, Literal

from launcher.backends import scheduler
from launcher.runs.directory import Run
from launcher.runs.goodput import TimeSpent, time_spent
from launcher.runs.heartbeat import MAX_BEAT_SECONDS, last_beat
from launcher.runs.history import Attempt, Failure, History, Submission, read_history

State = Literal["pending", "running", "stopped", "cancelled", "failed", "completed"]

# A process on another machine cannot be asked, so it counts as gone after this long without a sign of life.
SILENCE_SECONDS = 300

_FINAL: dict[str | None, State] = {"finish": "completed", "fail": "failed", "cancel": "cancelled", "stop": "stopped"}


@dataclass(frozen=True)
class Status:
    run: Run
    history: History
    state: State
    detail: str | None = None

    @property
    def is_live(self) -> bool:
        return self.state in ("pending", "running")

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
            return 0
        return (
            self.latest.end_step if self.state == "running" and not self.latest.action else self.latest.saved_step
        ) or 0

    @property
    def total_steps(self) -> int | None:
        submission = self.history.submissions[-1] if self.history.submissions else None
        if self.latest and submission and (self.latest.submission == submission.number or not submission.total_steps):
            return self.latest.total_steps
        return submission.total_steps if submission else None

    @property
    def metrics(self) -> dict[str, float]:
        return self.latest.metrics if self.latest else {}

    @property
    def eta_seconds(self) -> float | None:
        """Of running time, at the pace of the latest attempt, with its validations and saves."""
        attempt = self.latest
        if not (
            self.is_live
            and attempt
            and self.total_steps
            and (steps := (attempt.end_step or 0) - (attempt.start_step or 0))
        ):
            return None
        return (self.total_steps - self.step) * (sum(attempt.seconds.values()) - attempt.seconds["start-up"]) / steps

    @property
    def failure(self) -> Failure | None:
        """The most recent one, even if the run has recovered from it."""
        return next((attempt.failure for attempt in reversed(self.history.attempts) if attempt.failure), None)

    @cached_property
    def time(self) -> TimeSpent:
        return time_spent(self.history, self.step)

    def reason_for(self, attempt: Attempt) -> str | None:
        """None for the attempt that is running."""
        if attempt.reason or (self.state == "running" and attempt is self.history.attempts[-1]):
            return attempt.reason
        if attempt.failure and attempt.failure.kind != "peer":
            return attempt.failure.kind
        # When a job comes back and nobody recorded why it left, its first node went down with the supervisor.
        came_back = self.history.attempts_of(attempt.submission)[-1] is not attempt or self.state == "pending"
        return "node_failure" if attempt.job_id and came_back else "lost"

    def as_dict(self) -> dict[str, Any]:
        attempts, saved = [], 0
        for attempt in self.history.attempts:
            start, end = (saved, saved) if attempt.start_step is None else (attempt.start_step, attempt.end_step)
            saved = saved if attempt.saved_step is None else attempt.saved_step
            attempts.append(
                {
                    "start_step": start,
                    "end_step": end,
                    "saved_step": saved,
                    "reason": self.reason_for(attempt),
                    "notes": [*attempt.remarks, *filter(None, [attempt.note])],
                    "failure": attempt.failure
                    and {
                        key: value for key, value in asdict(attempt.failure).items() if key not in ("kind", "hardware")
                    },
                    **{key: getattr(attempt, key) for key in ("job_id", "nodes", "ranks", "start_time", "end_time")},
                }
            )
        return {
            "run": str(self.run.path),
            **{
                key: getattr(self, key)
                for key in ("state", "detail", "step", "total_steps", "job_id", "eta_seconds", "metrics")
            },
            "goodput": self.time.goodput,
            "seconds": {**self.time.seconds, "queued": self.time.queued},
            "attempts": attempts,
        }


def statuses(runs: Sequence[Run]) -> list[Status]:
    """With at most one call to the scheduler."""
    histories = [read_history(run) for run in runs]
    open_jobs = [
        job_id for history in histories if not _settled(history) and (job_id := history.submissions[-1].job_id)
    ]
    queue: dict[str, scheduler.QueueEntry] | scheduler.SlurmError
    try:
        queue = scheduler.queue(open_jobs)
    except scheduler.SlurmError as error:
        queue = error
    results = []
    for run, history in zip(runs, histories, strict=True):
        state = _settled(history) or _unsettled(run, history, queue)
        if not _settled(history) and state[0] not in ("pending", "running"):
            history = read_history(run)  # it may have ended properly between the two looks
            state = _settled(history) or _unsettled(run, history, queue)
        results.append(Status(run, history, *state))
    return results


def status_of(run: Run) -> Status:
    return statuses([run])[0]


def _last_attempt(history: History) -> Attempt | None:
    attempts = history.attempts
    return attempts[-1] if attempts and attempts[-1].submission == history.submissions[-1].number else None


def _settled(history: History) -> tuple[State, str | None] | None:
    if not history.submissions:
        return "stopped", "never started"
    attempt = _last_attempt(history)
    if attempt and attempt.action in _FINAL:
        return _FINAL[attempt.action], attempt.note
    submission = history.submissions[-1]
    if attempt is None and submission.backend == "local" and (submission.cancelled or submission.withdrawn):
        return "cancelled" if submission.cancelled else "stopped", "before it started"
    return None


def _unsettled(
    run: Run, history: History, queue: dict[str, scheduler.QueueEntry] | scheduler.SlurmError
) -> tuple[State, str | None]:
    submission, attempt = history.submissions[-1], _last_attempt(history)
    awaited = attempt is None or attempt.action == "requeue"
    entry = None
    if submission.job_id is None:
        if _process_is_alive(run, submission):
            return "pending" if awaited else "running", None
    elif isinstance(queue, scheduler.SlurmError):
        # A folder that was copied to a machine without SLURM must not stay live for ever.
        if not isinstance(queue, scheduler.NoSlurm) or _seen_lately(run, submission):
            return "pending" if awaited else "running", f"by its own records; {queue}"
        return "stopped", "silent, and there is no SLURM here to ask"
    elif (entry := queue.get(submission.job_id)) and entry.state not in scheduler.ENDED:
        if entry.state in scheduler.WAITING:
            return "pending", _WAITING_FOR.get(entry.reason, entry.reason)
        if entry.state == "COMPLETING" and awaited:
            return "pending", "its job is ending"
        if submission.backend == "slurm" or awaited or _process_is_alive(run, submission):
            return "running", "saving and leaving" if entry.state == "COMPLETING" else None
    elif entry is None and attempt and attempt.reason is None and time.time() - last_beat(run) < 2 * MAX_BEAT_SECONDS:
        return "running", "by its own records; squeue does not list its job, which may be on another cluster"
    if submission.cancelled or (entry and entry.state == "CANCELLED") or (attempt and attempt.reason == "cancelled"):
        return "cancelled", None
    if attempt is None and submission.log and os.path.exists(submission.log):
        return "failed", f"its batch script ended before any rank started; see {submission.log}"
    if entry and awaited:
        return "failed", f"SLURM ended its job as {entry.state}; see {submission.log}"
    if awaited and submission.job_id:
        return (
            "cancelled",
            "its job left the queue unstarted; if nobody cancelled it, check that the nodes see the run directory",
        )
    return "failed" if attempt and attempt.failure else "stopped", "its processes are gone"


_WAITING_FOR = {
    "None": "about to start",
    "BeginTime": "BeginTime: SLURM holds a requeued job back for a short while",
    "Resources": "Resources: waiting for free nodes",
    "Priority": "Priority: other jobs are ahead",
    "JobArrayTaskLimit": "JobArrayTaskLimit: slurm.max_parallel runs are already running",
}


def _process_is_alive(run: Run, submission: Submission) -> bool:
    if submission.pid and submission.host == os.uname().nodename:
        from launcher.backends.processes import is_alive  # psutil is slow to import

        return is_alive(submission.pid, submission.process_start)
    return _seen_lately(run, submission)


def _seen_lately(run: Run, submission: Submission) -> bool:
    return time.time() - max(last_beat(run), submission.time) < SILENCE_SECONDS
