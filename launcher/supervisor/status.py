"""What `status` shows of a run whose state is known: its step, time left, failure and attempts."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec

from launcher.errors import UserError
from launcher.runs.changes import Change, read_changes
from launcher.runs.deliveries import logger_errors
from launcher.runs.directory import Run
from launcher.runs.events import read_events, read_kept
from launcher.runs.goodput import TimeSpent, seconds_per_step, time_spent
from launcher.runs.history import Attempt, History
from launcher.runs.protocol import Compared, Failure
from launcher.runs.usage import Sample, latest_attempt, merged, read_usage, read_waiting
from launcher.supervisor import advice
from launcher.supervisor.states import State

STALL_STEPS, MIN_STALL_SECONDS = 10, 10.0  # a silence of that many usual steps, and at least that long, is a stall
FIRST_STEP_SECONDS = 120.0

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
        return self.state not in ("completed", "pruned") and not (
            self.state == "failed" and self.failure and self.failure.kind == "error"
        )

    @cached_property
    def pruned_step(self) -> float | None:
        """The step of the result for which it was pruned. It may have saved a later one."""
        events = read_events(self.run.comparisons) if self.state == "pruned" else []
        return next((each.step for each in reversed(events) if isinstance(each, Compared)), None)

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
        return self.history.last_with_steps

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
        if self.is_suspended or self.is_stalled or not (self.is_live and self.total_steps):
            return None
        pace = seconds_per_step(self.history)
        return None if pace is None else max(0, self.total_steps - self.step) * pace

    @property
    def _training(self) -> Attempt | None:
        return self.latest if self.latest and self._is_running(self.latest) else None

    @property
    def seconds_since_step(self) -> float | None:
        """None unless an attempt that reports steps is running."""
        step_time = self._training.step_time if self._training else None
        return None if step_time is None else max(0.0, time.time() - step_time)

    @property
    def usual_step_seconds(self) -> float | None:
        return seconds_per_step(self.history) or seconds_per_step(self.history, min_seconds=0)

    @property
    def is_stalled(self) -> bool:
        """Whether it has shown no work for far longer than a step usually takes."""
        if self.is_suspended or not (attempt := self._training) or attempt.report_time is None:
            return False
        least = MIN_STALL_SECONDS if attempt.end_step != attempt.start_step else FIRST_STEP_SECONDS
        return time.time() - attempt.report_time > max(least, STALL_STEPS * (self.usual_step_seconds or 0))

    @cached_property
    def _samples(self) -> list[list[Sample]]:
        return read_usage(self.run)

    @cached_property
    def usage(self) -> list[Sample]:
        """For each node, the whole of the last attempt that has samples."""
        return [merged(samples) for samples in latest_attempt(self._samples)]

    @property
    def failure(self) -> Failure | None:
        """The most recent failure, even if the run has recovered from it."""
        return next((attempt.failure for attempt in reversed(self.history.attempts) if attempt.failure), None)

    @cached_property
    def time(self) -> TimeSpent:
        return time_spent(self.history, self.step)

    @cached_property
    def advice(self) -> str | None:
        """A line for each thing to do. For a failed run, only what helps with its failure."""
        attempts = self.history.attempts_of(self.history.submissions[-1].number) if self.history.submissions else []
        faults = [attempt for attempt in attempts if attempt.failure]
        lines = [advice.after_out_of_memory(self.run, faults[-1], self._samples)] if faults else []
        if self.state == "failed":
            lines += [advice.how_to_resume(self.run, attempts[-1])] if attempts else []
        else:
            lines += [*self._advice_on_usage(attempts), advice.what_would_help(self.history, self.time)]
        return "\n".join(filter(None, lines)) or None

    def _advice_on_usage(self, attempts: list[Attempt]) -> Iterator[str | None]:
        attempt = next((each for each in attempts if self.usage and each.number == self.usage[0].attempt), None)
        if attempt is None:
            return
        yield advice.on_last_rank(read_waiting(self.run, attempt.number), attempt.ranks or 0)
        is_whole_run = self.state == "completed" and len(self.history.attempts) == 1
        with suppress(UserError):  # one run of a newer format must not spoil the list of all
            yield from advice.on_usage(attempt, latest_attempt(self._samples), self.run.config_values(), is_whole_run)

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
            on_loss = None if self._is_running(attempt) else advice.note_on_loss(attempt, lost)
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
            "seconds_since_step": self.seconds_since_step,
            "usage": [_usage_as_dict(node) for node in self.usage],
            "suspended": self.is_suspended,
            "pruned_step": self.pruned_step,
            "version": self.history.submissions[-1].version if self.history.submissions else None,
            "goodput": self.time.goodput,
            "advice": self.advice,
            "seconds": {**self.time.seconds, "queued": self.time.queued},
            "changes": [change._asdict() for change in self.changes],
            "kept": read_kept(self.run),
            "logger_errors": logger_errors(self.run),
            "attempts": attempts,
        }


def _usage_as_dict(node: Sample) -> dict[str, Any]:
    return {
        "node": node.node,
        "cpus_used": node.cpus,
        "cpus": node.allocated_cpus,
        "peak_memory_bytes": node.memory_bytes,
        "memory_limit_bytes": node.allocated_memory_bytes,
        "gpus": [msgspec.structs.asdict(gpu) for gpu in node.gpus],
    }
