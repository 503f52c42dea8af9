"""The one loop that trains every job."""

import logging
import math
from contextlib import ExitStack, suppress
from typing import Any

from launcher.errors import UserError
from launcher.training.callbacks import result_named
from launcher.training.data import loading
from launcher.training.job import Job
from launcher.training.monitor import Monitor
from launcher.training.parallel import UNUSED_PARAMETERS_FIX, unused_names
from launcher.training.seeding import Use, mix, seed_all
from launcher.training.state import TrainingState
from launcher.training.step import Health, Verdict
from launcher.training.tally import combine, means

log = logging.getLogger(__name__)


class Loop(ExitStack):
    def __init__(self, session: Any) -> None:
        super().__init__()
        self.session, self.run, self.world, self.config = session, session.run, session.world, session.config
        self.state = state = TrainingState(session)
        self.monitor = Monitor(session, state.position.step, state.total_steps)
        self.position, self.job, self.callbacks = state.position, state.job, state.callbacks
        self._has_hooks = bool(state.callbacks.all) or any(
            getattr(type(self.job), hook) is not getattr(Job, hook) for hook in ("before_step", "after_step")
        )
        self._skipped_in_a_row = 0
        self._counts: dict[str, float] = {}
        if not self.config.validation.only:
            state.stepper.before_update = session.before_update

    @property
    def step(self) -> int:
        return self.position.step

    @property
    def is_at_the_end(self) -> bool:
        return self.position.ended_early or self.step >= (self.state.total_steps or math.inf)

    def train(self) -> bool:
        """Returns whether the run has completed. If it has not, it has saved."""
        state, position, config = self.state, self.position, self.config
        self._hook("on_train_start")
        for note in state.notes:
            self.session.progress.remark(note)
        self.session.begin(self.step, state.total_steps, self.step + (not position.validation_due))
        # A warning that came during start-up must not stop the first piece of work, or the run might never get on.
        stop = position.validation_due and self._close_step(Verdict(), {"SIGTERM", "SIGINT"}, save=True)
        if not stop and not self.is_at_the_end:
            loader = self.enter_context(loading(state.batches, state.sampler, config.train.workers, self.world.device))
            batches = self.session.stopwatch.timing(loader)
        while not stop and not self.is_at_the_end:
            step = position.step
            if config.log.trace_steps:
                self.monitor.trace(step + 1)
            if self._has_hooks:
                self._before_step()
            verdict = state.stepper(step, batches, self.session.vote)
            state.set_step(step + 1)
            if step == 0 and not config.train.unused_parameters and (names := unused_names(self.job)):
                log.warning("The loss did not depend on %s. %s", names, UNUSED_PARAMETERS_FIX)
            if self._has_hooks:
                self._after_step()
            position.validation_due = self.is_at_the_end or (
                bool(state.validator.datasets) and config.validation.is_due(step + 1, state.steps_per_epoch)
            )
            self._count_skipped(verdict.health)
            if verdict.stop or position.validation_due:
                self._count_skipped(state.stepper.catch_up())
            stop = self._close_step(verdict)
        return self._finish()

    def _close_step(self, verdict: Verdict, urgent: set[str] | None = None, save: bool = False) -> bool:
        """Logs, validates and saves, as each is due. Returns whether to stop."""
        config, position, step, per_epoch = self.config, self.position, self.step, self.state.steps_per_epoch
        stop = verdict.stop
        self.session.finished_step(step)
        if position.validation_due or config.log.is_due(step, per_epoch):
            if urgent is None:
                position.unlogged_values |= self._training_values()
            if position.validation_due and not stop:
                stop = self._validate(urgent)
                save |= position.best_step == step
            if not position.validation_due:
                self._write_line()
        if save or stop or verdict.save or self.is_at_the_end or config.checkpoint.is_due(step, per_epoch):
            self._save(is_last=stop or self.is_at_the_end)
        return stop

    def _finish(self) -> bool:
        completed = self.is_at_the_end and not self.position.validation_due
        self.monitor.trace(None)
        self.session.finish(self.step, self.position.results if completed else None)
        if completed:
            self._hook("on_train_end")
        return completed

    def _before_step(self) -> None:
        self._seed_hooks(0)
        if self.step % self.state.steps_per_epoch == 0:
            self.callbacks.call("on_epoch_start")
        self.callbacks.call("on_step_start")
        self.job.before_step()

    def _after_step(self) -> None:
        self._seed_hooks(1)
        self.job.after_step()
        self.callbacks.call("on_step_end")
        if self.step % self.state.steps_per_epoch == 0:
            self.callbacks.call("on_epoch_end")
        self.position.ended_early |= self.callbacks.want_to_finish

    def _hook(self, name: str, *arguments: object) -> None:
        self._seed_hooks(2)
        self.callbacks.call(name, *arguments)

    def _seed_hooks(self, moment: int) -> None:
        seed_all(mix(self.config.train.seed, Use.HOOK, self.step, moment), self.world.device)

    def _count_skipped(self, health: Health | None) -> None:
        if health is None:
            return
        scaler, values = self.state.stepper.scaler, self.position.unlogged_values
        if health.skipped:
            values["train/skipped_steps"] = values.get("train/skipped_steps", 0) + 1
        if not health.skipped or (health.loss_is_finite and scaler and scaler.get_scale() > 1):
            self._skipped_in_a_row = 0  # fp16 overflows on purpose, to find its scale
            return
        self._skipped_in_a_row += 1
        own = {name for losses in health.losses for name, loss in losses.items() if not loss.isfinite()}
        terms = sorted(set().union(*self.world.gather(own)))
        what = f"the loss {' and '.join(map(repr, terms))}" if terms else "a gradient"
        log.warning("Step %d was skipped: %s is not finite.", health.step, what)
        if self._skipped_in_a_row >= min(self.config.recovery.max_nonfinite_steps, self.state.total_steps or math.inf):
            raise UserError(
                f"At step {health.step}, {what} has not been finite for {self._skipped_in_a_row} steps in a row. "
                "The weights were left alone. Check the data and the loss, or start again with a lower learning rate."
            )

    def _collect(self) -> None:
        """Brings the ranks' sums together on rank 0."""
        stepper = self.state.stepper
        parts = self.world.gather_on_first((stepper.values.take(), stepper.counts.take()))
        self.position.unlogged_sums = combine([self.position.unlogged_sums, *(values for values, _ in parts)])
        for name, (total, _) in combine(counts for _, counts in parts).items():
            self._counts[name] = self._counts.get(name, 0.0) + total

    def _training_values(self) -> dict[str, float]:
        self._collect()
        values = means(self.position.unlogged_sums, "train/")
        values |= {f"lr/{name}": float(group.lr) for name, group in self.state.groups.items()}
        values |= {
            f"dynamic_batch/{controller.count}": controller.size for controller in self.state.stepper.controllers
        }
        values |= self.monitor.speed(self.step, self._counts)
        self.position.unlogged_sums, self._counts = {}, {}
        return values

    def _validate(self, urgent: set[str] | None) -> bool:
        """Returns whether to stop. Cut short, the validation stays due."""
        position, validator = self.position, self.state.validator
        if not validator.datasets:
            position.validation_due = False
            return False

        def should_stop() -> bool:
            return bool(self.session.signals.received() & (urgent or {"SIGTERM", "SIGINT", "SIGUSR2"}))

        with self.session.stopwatch.phase("validation"):
            self._hook("on_validation_start")
            try:
                results = validator(should_stop)
                for setting, name in self._watched_results() if results else ():
                    result_named(name, results or {}, setting)
            except Exception:
                self._rescue()
                raise
            self._hook("on_validation_end", results or {})
        if results is None:
            return True
        self._take_results(results)
        return any(self.world.gather(should_stop()))

    def _watched_results(self) -> list[tuple[str, str]]:
        names = [("checkpoint.best", self.config.checkpoint.best)]
        names += [("schedule.monitor", group.settings.monitor) for group in self.state.groups.values()]
        return [(setting, name) for setting, name in names if name and not self.config.validation.only]

    def _take_results(self, results: dict[str, float]) -> None:
        position, checkpoint = self.position, self.config.checkpoint
        position.validation_due, position.results = False, results
        position.unlogged_values |= results
        position.ended_early |= self.callbacks.want_to_finish
        for group in self.state.groups.values():
            if group.settings.monitor:
                group.schedule.step(results[group.settings.monitor])
        value, sign = results.get(checkpoint.best or "", math.nan), 1 if checkpoint.best_mode == "min" else -1
        if math.isfinite(value) and (position.best_value is None or sign * value < sign * position.best_value):
            position.best_step, position.best_value = self.step, value

    def _rescue(self) -> None:
        """A bug in validation should not cost the training before it. The other ranks may be gone: no collectives."""
        with suppress(Exception):
            self._hook("on_validation_end", {})
            if self.world.is_first and not self.config.validation.only:
                self.session.save(self.state.state_dict(), self.position.best_step)

    def _write_line(self) -> None:
        values = self.position.unlogged_values | self.callbacks.logged
        if self.world.is_first:
            self.session.log(self.step, values, self.state.validator.previews)
            self.monitor.print_line(self.step, values)
        for waiting in (self.position.unlogged_values, self.callbacks.logged, self.state.validator.previews):
            waiting.clear()

    def _save(self, is_last: bool) -> None:
        if self.config.validation.only:
            return
        with self.session.stopwatch.phase("saving"):
            self._collect()
            self.position.unlogged_values |= self.callbacks.logged
            if self.world.is_first:
                self.session.save(self.state.state_dict(), self.position.best_step, is_last)
