"""`--prune`: asynchronous successive halving, decided by each run's own supervisor from the files of the others."""

import logging
from collections.abc import Sequence
from itertools import count

from launcher.config.schema import Prune
from launcher.runs.directory import Run, is_sweep
from launcher.runs.events import read_events, read_progress, record_event
from launcher.runs.history import Attempt
from launcher.runs.metrics import MetricsTail, Values, survey_metrics
from launcher.runs.protocol import Compared, Failure
from launcher.runs.rungs import REDUCTION, Rungs, is_in_best_third

DEFAULT_RUNGS = 2  # at most, in a run of a known length with no prune.first_step. A third loses too many late winners
TRAINING_LOSSES = ("loss", "train/loss", "train_loss")

log = logging.getLogger(__name__)


class Pruner:
    """Follows one attempt's metrics. Once the run should end, `why_pruned` or `error` says why."""

    def __init__(self, run: Run, attempt: int, settings: Prune, earlier: Sequence[Attempt]) -> None:
        self.run, self.attempt, self.settings, self.key = run, attempt, settings, settings.key or ""
        self.why_pruned: str | None = None
        self.error: Failure | None = None
        member = run.name.partition("-")[0]
        was_taken_up = any(each.action in ("prune", "finish") for each in earlier)
        self._is_active = bool(self.key) and not was_taken_up and member.isdecimal() and is_sweep(run.path.parent)
        if not self._is_active:
            return
        self._rungs, self._tail = Rungs(run.path.parent, settings, int(member)), MetricsTail(run)
        self._latest: Values = {}
        self._best: float | None = None
        self._total_steps = next((each.total_steps for each in reversed(earlier) if each.total_steps), None)
        self._last: Compared | None = None
        for event in read_events(run.comparisons):
            if isinstance(event, Compared) and event.rungs == self._rungs.name:
                self._last, self.why_pruned = event, event.why_pruned

    def look(self) -> bool:
        """Makes the comparisons that are due. Returns whether the run should end."""
        if self._is_open():
            for step, values in self._tail.read():
                self._take(step, values)
                if not self._is_open():
                    break
        return bool(self.why_pruned or self.error)

    def conclude(self, failure: Failure | None, completed: bool) -> None:
        """The last look, which takes in how the ranks have ended."""
        try:
            self.look()
            if self._is_open() and failure and failure.has_diverged:
                self._compare(self._next_rung, failure.step or 0, None, 0)
        except OSError as error:  # the attempt's end must still be recorded
            log.warning("The run could not be compared with the others: %s", error)
            return
        if self._is_open() and completed and self.key not in self._latest:
            self._miss_key("to its end")

    def _is_open(self) -> bool:
        return self._is_active and not (self.why_pruned or self.error)

    @property
    def _next_rung(self) -> int:
        return self._last.rung + 1 if self._last else 0

    def _take(self, step: float, values: Values) -> None:
        if not self._latest and (progress := read_progress(self.run, self.attempt)):  # it comes before the first line
            self._total_steps = progress.total_steps
        self._latest |= values
        if self.key not in values:
            if self.key not in self._latest and step > self._step_to_miss_key():
                self._miss_key(f"by step {step}")
            return
        if (value := values[self.key]) is not None:
            better = max if self.settings.mode == "max" else min
            self._best = value if self._best is None else better(self._best, value)
        if self._last and step <= self._last.step:  # an earlier attempt has been through this
            return
        first_step = self._first_step(step)
        is_at_end = self._total_steps is not None and step >= self._total_steps
        if value is None and self._best is not None:
            self._compare(self._next_rung, step, None, first_step)
        elif 0 < first_step * REDUCTION**self._next_rung <= step and not is_at_end:
            # One value counts once, even if it is the first after several rungs.
            rung = next(each for each in count() if first_step * REDUCTION ** (each + 1) > step)
            has_diverged = any(self._latest.get(name, 0) is None for name in TRAINING_LOSSES)
            self._compare(rung, step, None if has_diverged else self._best, first_step)

    def _first_step(self, step: float) -> float:
        """By default that of the first result after the start, but not too early in a run of a known length."""
        if self._last:
            return self._last.first_step
        return self.settings.first_step or max(step, (self._total_steps or 0) // REDUCTION**DEFAULT_RUNGS)

    def _step_to_miss_key(self) -> float:
        """The first comparison waits for the key, which may come only with the next validation."""
        if self.settings.first_step:
            return self.settings.first_step * REDUCTION - 1
        return self._total_steps / 2 + 1 if self._total_steps else float("inf")

    def _compare(self, rung: int, step: float, value: float | None, first_step: float) -> None:
        place, among = self._rungs.place(rung, value)
        event = Compared(rungs=self._rungs.name, first_step=first_step, rung=rung, step=step, value=value)
        if value is None:
            event.why_pruned = f"at step {step}, it had diverged"
        elif not is_in_best_third(place, among):
            event.why_pruned = f"at step {step}, {self.key} {value:.4g} had place {place} of {among}"
        record_event(self.run.comparisons, event)
        self._last, self.why_pruned = event, event.why_pruned

    def _miss_key(self, when: str) -> None:
        said = [f"--prune: the run has not logged {self.key!r} {when}."]
        if self._latest:
            said.append(f"It has logged {', '.join(sorted(self._latest))}.")
        said += survey_metrics(self.run).left_out or ([] if self._latest else [f"{self.run.metrics} has no values."])
        said.append(
            "Resume the sweep with --new-code, another prune.key, or a later prune.first_step if the key comes later."
        )
        self.error = Failure("error", " ".join(said))
