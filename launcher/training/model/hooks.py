"""Calls the job's hooks and its callbacks, with the same random numbers on every rank."""

from collections.abc import Mapping
from pathlib import Path

import torch

from launcher.config.schema import Config
from launcher.training.callbacks import SHIPPED, build_callback
from launcher.training.job import Job
from launcher.training.seeding import Moment, Use, mix, seed_all


class Hooks:
    def __init__(self, job: Job, config: Config, code: Path | None, device: torch.device, is_first_rank: bool) -> None:
        self._job, self._seed, self._device = job, config.train.seed, device
        self.callbacks = [build_callback(entry, code) for entry in config.callbacks]
        self.logged: dict[str, float] = {}
        for callback in self.callbacks:
            callback.job, callback.is_first_rank, callback._logged = job, is_first_rank, self.logged
        job_has_hooks = type(job).before_step is not Job.before_step or type(job).after_step is not Job.after_step
        self.has_users_code = job_has_hooks or any(type(each) not in SHIPPED.values() for each in self.callbacks)
        self._has_any = job_has_hooks or bool(self.callbacks)

    @property
    def want_to_finish(self) -> bool:
        return any(callback._finish for callback in self.callbacks)

    def train_start(self) -> None:
        self._seed_for(Moment.BETWEEN_STEPS)
        for callback in self.callbacks:
            callback.on_train_start()

    def before_step(self, starts_epoch: bool) -> None:
        if self._has_any:
            self._seed_for(Moment.BEFORE_STEP)
            self.start_step_for_callbacks(starts_epoch)
            self._job.before_step()

    def after_step(self, ends_epoch: bool) -> None:
        if self._has_any:
            self._seed_for(Moment.AFTER_STEP)
            self._job.after_step()
            self.end_step_for_callbacks(ends_epoch)

    def start_step_for_callbacks(self, starts_epoch: bool) -> None:
        if starts_epoch:
            for callback in self.callbacks:
                callback.on_epoch_start()
        for callback in self.callbacks:
            callback.on_step_start()

    def end_step_for_callbacks(self, ends_epoch: bool) -> None:
        for callback in self.callbacks:
            callback.on_step_end()
        if ends_epoch:
            for callback in self.callbacks:
                callback.on_epoch_end()

    def validation_start(self) -> None:
        self._seed_for(Moment.BETWEEN_STEPS)
        for callback in self.callbacks:
            callback.on_validation_start()

    def validation_end(self, results: Mapping[str, float]) -> None:
        self._seed_for(Moment.BETWEEN_STEPS)
        for callback in reversed(self.callbacks):  # so that callbacks which swap the weights nest
            callback.on_validation_end(results)

    def train_end(self) -> None:
        self._seed_for(Moment.BETWEEN_STEPS)
        for callback in self.callbacks:
            callback.on_train_end()

    def parameters_changed(self) -> None:
        for callback in self.callbacks:
            callback._on_parameters_changed()

    def _seed_for(self, moment: Moment) -> None:
        seed_all(mix(self._seed, Use.HOOK, self._job.progress.step, moment), self._device)
