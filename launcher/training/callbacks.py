"""Hooks around the loop, named in the config, and the two that ship."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import torch

from launcher.config.schema import Named
from launcher.errors import UserError, suggestion
from launcher.training.importing import import_class
from launcher.training.job import Job, Progress
from launcher.training.optimizers import SettingError, construct
from launcher.training.tally import as_number


class Callback:
    """The keys of its config entry, other than `name`, go to `__init__`. Every hook runs on every rank.

    `job` is set before the first hook. Write files only where `is_first_rank` is true.
    """

    job: Job
    is_first_rank: bool = True

    @property
    def progress(self) -> Progress:
        return self.job.progress

    def log(self, name: str, value: float | torch.Tensor) -> None:
        """Adds rank 0's value to the next line of metrics."""
        self._logged[name] = as_number(name, value)

    def finish(self) -> None:
        """Ends the run after this step, with a last validation and checkpoint.

        All ranks must call it together, so decide from `progress`, the weights or validation results alone.
        """
        self._finish = True

    def on_train_start(self) -> None:
        """At the start of every attempt, after `load_state_dict` if there is a checkpoint."""

    def on_epoch_start(self) -> None: ...

    def on_step_start(self) -> None: ...

    def on_step_end(self) -> None: ...

    def on_epoch_end(self) -> None: ...

    def on_validation_start(self) -> None: ...

    def on_validation_end(self, results: Mapping[str, float]) -> None:
        """`results` is empty if a signal or an error cut the validation short. It then runs again on resume."""

    def on_train_end(self) -> None:
        """Once the run has completed."""

    def state_dict(self) -> dict[str, Any]:
        """Rank 0's is saved with each checkpoint."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    _logged: dict[str, float]
    _finish = False


class EarlyStopping(Callback):
    """Ends the run after `patience` validations in a row that did not improve `metric` by more than `min_delta`."""

    def __init__(
        self, metric: str, mode: Literal["min", "max"] = "min", patience: int = 3, min_delta: float = 0.0
    ) -> None:
        if mode not in ("min", "max") or patience < 1:
            raise UserError("mode must be min or max, and patience at least 1.")
        self.metric, self.sign, self.patience, self.min_delta = metric, 1 if mode == "min" else -1, patience, min_delta
        self.best, self.waited = math.inf, 0

    def on_validation_end(self, results: Mapping[str, float]) -> None:
        if not results:
            return
        value = self.sign * result_named(self.metric, results, "early_stopping.metric")
        self.best, self.waited = (value, 0) if value < self.best - self.min_delta else (self.best, self.waited + 1)
        if self.waited >= self.patience:
            self.finish()

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "waited": self.waited}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best, self.waited = state["best"], state["waited"]


class Ema(Callback):
    """A moving average of the parameters, used for validation, `load_job` and `export`."""

    def __init__(self, decay: float = 0.999) -> None:
        if not 0 <= decay < 1:
            raise UserError("decay must be at least 0 and below 1.")
        self.decay = decay
        self.average: dict[str, torch.Tensor] = {}

    def on_train_start(self) -> None:
        live = {name: value.detach() for name, value in self.job.named_parameters() if value.requires_grad}
        self.average = {name: self.average.get(name, value).to(value.device, copy=True) for name, value in live.items()}
        self._live = list(live.values())

    def on_step_end(self) -> None:
        step = self.progress.step
        decay = min(self.decay, step / (step + 9))  # early on, the random start should fade quickly
        torch._foreach_lerp_(list(self.average.values()), self._live, 1 - decay)

    def on_validation_start(self) -> None:
        self._trained = [value.clone() for value in self._live]
        torch._foreach_copy_(self._live, list(self.average.values()))

    def on_validation_end(self, results: Mapping[str, float]) -> None:
        torch._foreach_copy_(self._live, self._trained)
        del self._trained

    def state_dict(self) -> dict[str, Any]:
        # Under every name of a tied parameter, so that the average can stand in for the weights.
        names = {value: name for name, value in self.job.named_parameters() if name in self.average}
        aliases = self.job.named_parameters(remove_duplicate=False)
        return {"average": {name: self.average[names[value]] for name, value in aliases if value in names}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.average = state["average"]


def result_named(name: str, results: Mapping[str, float], setting: str) -> float:
    if name not in results:
        raise UserError(f"{setting}: validation has no result {name!r}. {suggestion(name, results)}")
    return results[name]


def build_callback(entry: Named, code: Path | None) -> Callback:
    shipped = {"early_stopping": EarlyStopping, "ema": Ema}
    if entry.name not in shipped and ":" not in entry.name:
        raise SettingError(
            ("name",), f"{entry.name!r} is unknown. {suggestion(entry.name, shipped)} Your own is file.py:Class."
        )
    return construct(shipped.get(entry.name) or import_class(entry.name, Callback, code), (), **entry.arguments)


class Callbacks:
    def __init__(self, entries: list[Named], job: Job, is_first_rank: bool, code: Path) -> None:
        self.all = [build_callback(entry, code) for entry in entries]
        self.logged: dict[str, float] = {}
        for callback in self.all:
            callback.job, callback.is_first_rank, callback._logged = job, is_first_rank, self.logged

    def call(self, hook: str, *arguments: Any) -> None:
        # Ends run in reverse, so that callbacks which swap the weights nest.
        for callback in reversed(self.all) if hook == "on_validation_end" else self.all:
            getattr(callback, hook)(*arguments)

    @property
    def want_to_finish(self) -> bool:
        return any(callback._finish for callback in self.all)
