"""The lines of metrics.jsonl: means since the last line, rates, speed, results, and what callbacks have logged."""

import logging
import time
from collections.abc import Mapping

from launcher.core.rank import RankSession
from launcher.job.loop.speed import Speedometer
from launcher.job.loop.training import Training
from launcher.job.tally import combine, means

PRINT_SECONDS = 15.0

log = logging.getLogger(__name__)


class TrainingLog:
    """What waits for its line is in the loop's state, so a line is the same whether or not a stop came before it."""

    def __init__(self, session: RankSession, training: Training) -> None:
        self._session, self._training, self._state = session, training, training.state
        self._speed = Speedometer(session, training.state.step, training.feed.total_steps)
        self._counts: dict[str, float] = {}
        self._next_print = 0.0
        self.gathers = 0

    def gather(self) -> None:
        """Brings the ranks' sums together in rank 0's state. All ranks call it."""
        state, stepper = self._state, self._training.stepper
        parts = self._session.world.gather_on_first((stepper.values.take(), stepper.counts.tally.take()))
        state.unlogged_sums = combine([state.unlogged_sums, *(values for values, _ in parts)])
        for name, (total, _) in combine(counts for _, counts in parts).items():
            self._counts[name] = self._counts.get(name, 0.0) + total
        state.unlogged_values, stepper.skipped.count = self.unlogged_values(), 0
        self.gathers += 1

    def unlogged_values(self) -> dict[str, float]:
        values = self._state.unlogged_values | self._training.model.hooks.logged
        if skipped := self._training.stepper.skipped.count:
            values["train/skipped_steps"] = values.get("train/skipped_steps", 0) + skipped
        return values

    def settings(self) -> dict[str, float]:
        """Those that change as the run goes."""
        groups, controllers = self._training.optimizers.groups, self._training.stepper.counts.controllers
        rates = {f"lr/{name}": float(group.lr) for name, group in groups.items()}
        return rates | {f"dynamic_batch/{each.count}": each.size for each in controllers}

    def add_training_values(self) -> None:
        """Ends the stretch of steps that the next line is about. All ranks call it."""
        self.gather()
        state = self._state
        state.unlogged_values |= means(state.unlogged_sums, "train/") | self.settings()
        state.unlogged_values |= self._speed.read(state.step, self._counts)
        state.unlogged_sums, self._counts = {}, {}

    def write_line(self) -> None:
        logged, previews = self._training.model.hooks.logged, self._training.validator.previews
        values = self._state.unlogged_values | logged
        if self._session.world.is_first:
            self._session.log(self._state.step, values, previews)
            self._print(values)
        for waiting in (self._state.unlogged_values, logged, previews):
            waiting.clear()

    def _print(self, values: Mapping[str, float]) -> None:
        """metrics.jsonl has every line; the log has one now and then."""
        step, total_steps = self._state.step, self._training.feed.total_steps
        if time.perf_counter() < self._next_print and step != total_steps:
            return
        self._next_print = time.perf_counter() + PRINT_SECONDS
        shown = [key for key in values if key.endswith(("/loss", "_per_second")) or key.startswith("lr/")]
        total = f"/{total_steps}" if total_steps else ""
        log.info("step %d%s  %s", step, total, "  ".join(f"{key} {values[key]:.4g}" for key in shown))
