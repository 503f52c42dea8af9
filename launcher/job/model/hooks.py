"""Calls the job's hooks and its callbacks, with the same random numbers on every rank."""

from collections.abc import Callable, Mapping
from pathlib import Path

import torch

from launcher.config.schema import Config
from launcher.job.callbacks import SHIPPED, Callback, build_callback
from launcher.job.job import Job, overrides
from launcher.job.seeding import Moment, Use, mix, seed_all


class Hooks:
    def __init__(
        self, job: Job, config: Config, code: Path | None, device: torch.device, logged: dict[str, float] | None
    ) -> None:
        """Callbacks log into `logged`, which only rank 0 has."""
        self._job, self._seed, self._device = job, config.train.seed, device
        self.callbacks = [build_callback(entry, code) for entry in config.callbacks]
        self.logged = {} if logged is None else logged
        for callback in self.callbacks:
            callback.job, callback.is_first_rank, callback._logged = job, logged is not None, self.logged
        self.users_callbacks = [each for each in self.callbacks if type(each) not in SHIPPED.values()]
        self.after_first_step: list[Callable[[], None]] = []  # of this attempt
        self.before_the_end: list[Callable[[], None]] = []
        job_has_hooks = overrides(job, "before_step") or overrides(job, "after_step")
        self.has_users_code = job_has_hooks or bool(self.users_callbacks)
        self._has_any = job_has_hooks or bool(self.callbacks)

    @property
    def want_to_finish(self) -> bool:
        return any(callback._finish for callback in self.callbacks)

    def train_start(self) -> None:
        self.seed(Moment.BETWEEN_STEPS)
        for callback in self.callbacks:
            callback.on_train_start()

    def before_step(self, starts_epoch: bool) -> None:
        if self._has_any:
            self.seed(Moment.BEFORE_STEP)
            start_step(self.callbacks, starts_epoch)
            self._job.before_step()

    def after_step(self, ends_epoch: bool) -> None:
        if self._has_any:
            self.seed(Moment.AFTER_STEP)
            self._job.after_step()
            end_step(self.callbacks, ends_epoch)
        while self.after_first_step:
            self.after_first_step.pop()()

    def validation_start(self) -> None:
        self.seed(Moment.BETWEEN_STEPS)
        for callback in self.callbacks:
            callback.on_validation_start()

    def validation_end(self, results: Mapping[str, float]) -> None:
        self.seed(Moment.BETWEEN_STEPS)
        for callback in reversed(self.callbacks):  # so that callbacks which swap the weights nest
            callback.on_validation_end(results)

    def train_end(self) -> None:
        for check in self.before_the_end:
            check()
        self.seed(Moment.BETWEEN_STEPS)
        for callback in self.callbacks:
            callback.on_train_end()

    def parameters_changed(self) -> None:
        for callback in self.callbacks:
            callback._on_parameters_changed()

    def seed(self, moment: Moment) -> None:
        seed_all(mix(self._seed, Use.HOOK, self._job.progress.step, moment), self._device)


def start_step(callbacks: list[Callback], starts_epoch: bool) -> None:
    if starts_epoch:
        for callback in callbacks:
            callback.on_epoch_start()
    for callback in callbacks:
        callback.on_step_start()


def end_step(callbacks: list[Callback], ends_epoch: bool) -> None:
    for callback in callbacks:
        callback.on_step_end()
    if ends_epoch:
        for callback in callbacks:
            callback.on_epoch_end()
