"""Hooks around the loop, named in the config, and the two that ship."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from launcher.config.schema import Named
from launcher.core.lines import as_number
from launcher.core.torch_internals import copy_all, lerp_all, saved_buffers
from launcher.errors import UserError, suggestion
from launcher.job.importing import import_class
from launcher.job.job import Job, Progress
from launcher.job.settings import SettingError, construct


class Callback:
    """The keys of its config entry, other than `name`, go to `__init__`. Every hook runs on every rank.

    `job` is set before the first hook. Write files only where `is_first_rank` is true.
    """

    job: Job
    is_first_rank: bool = True

    @property
    def progress(self) -> Progress:
        return self.job.progress

    def log(self, name: str, value: float | Tensor) -> None:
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
        """Saved with each checkpoint. Each rank gets its own back, or rank 0's if the number of ranks has changed."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    def _on_parameters_changed(self) -> None:
        """After the job has made or unfrozen some, and before they are updated."""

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
    """A moving average of the trained parameters and the buffers, used for validation, `load_job` and `export`."""

    def __init__(self, decay: float = 0.999) -> None:
        if not 0 <= decay < 1:
            raise UserError("decay must be at least 0 and below 1.")
        self.decay = decay
        self.average: dict[str, Tensor] = {}
        self._homes: dict[str, tuple[nn.Module, str]] = {}  # a job may rebind a buffer, so each is looked up anew
        self._parameters: dict[str, nn.Parameter] = {}  # whose averages these are
        self._left_out: set[str] = set()
        self.revision = [0]  # counts the changes to what is averaged

    def on_train_start(self) -> None:
        self._on_parameters_changed()

    def on_step_end(self) -> None:
        step = self.progress.step
        decay = min(self.decay, step / (step + 9))  # early on, the random start should fade quickly
        if any(live.shape != mean.shape for live, mean in zip(self._live(), self.average.values(), strict=True)):
            self._on_parameters_changed()  # quantisation resizes its buffers
        averages = list(self.average.values())
        lerp_all(averages, [live.to(mean.dtype) for live, mean in zip(self._live(), averages, strict=True)], 1 - decay)

    def on_validation_start(self) -> None:
        self._trained = [value.clone() for value in self._live()]
        copy_all(self._live(), list((self.average | whole_numbers(self._buffers())).values()))

    def on_validation_end(self, results: Mapping[str, float]) -> None:
        copy_all(self._live(), self._trained)
        del self._trained

    def state_dict(self) -> dict[str, Any]:
        """Under every name of a tied tensor, so that the average can stand in for the weights."""
        averages = {id(getattr(*home)): self.average[name] for name, home in self._homes.items()}
        weights = {name: getattr(*home) for name, home in _weights_of(self.job).items()}
        average = {name: averages[id(weight)] for name, weight in weights.items() if id(weight) in averages}
        buffers = [name for name in average if not isinstance(weights[name], nn.Parameter)]
        return {"average": average, "buffers": buffers, "left_out": sorted(self._left_out)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.average = state["average"]
        self._left_out = set(state.get("left_out", ()))

    def _on_parameters_changed(self) -> None:
        """Starts an average for each weight that has none yet. One that is frozen later keeps its own."""
        by_parameter = {parameter: self.average[name] for name, parameter in self._parameters.items()}
        by_name = {name: mean for name, mean in self.average.items() if name not in self._parameters}
        self.revision[0] += 1
        self.average, self._homes, self._parameters, seen = {}, {}, {}, set()
        for name, home in _weights_of(self.job).items():
            value = getattr(*home)
            before = by_parameter.get(value, by_name.get(name))
            if id(value) in seen or nn.parameter.is_lazy(value) or (before is None and not self._takes(name, value)):
                continue
            seen.add(id(value))
            start = value.detach() if before is None or before.shape != value.shape else before
            # In half precision, a step of 1 - decay would be rounded away.
            self.average[name] = start.to(value.device, torch.promote_types(value.dtype, torch.float32), copy=True)
            self._homes[name] = home
            if isinstance(value, nn.Parameter):
                self._parameters[name] = value
                self.average[name] = nn.Parameter(self.average[name], False)  # which marks it as alike on all ranks

    def _takes(self, name: str, value: Tensor) -> bool:
        if isinstance(value, nn.Parameter):
            return value.requires_grad
        if not value.is_floating_point() or value.layout is not torch.strided:
            return False
        if not value.isfinite().all():
            self._left_out.add(name)  # its average would be NaN, so it stays out even once it is finite
        return name not in self._left_out

    def _buffers(self) -> dict[str, Tensor]:
        return {name: getattr(*home) for name, home in self._homes.items() if name not in self._parameters}

    def _live(self) -> list[Tensor]:
        return [getattr(*home).detach() for home in self._homes.values()]


def whole_numbers(buffers: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A buffer of whole numbers is a counter or a mask, whatever its dtype, and stands as it is."""
    return {name: value.detach() for name, value in buffers.items() if torch.equal(value, value.round())}


def _weights_of(job: Job) -> dict[str, tuple[nn.Module, str]]:
    """The module and attribute of each parameter and saved buffer, under all their names."""
    parameters = {
        f"{path}.{name}".removeprefix("."): (module, name)
        for path, module in job.named_modules(remove_duplicate=False)
        for name, _ in module.named_parameters(recurse=False, remove_duplicate=False)
    }
    return parameters | saved_buffers(job)


SHIPPED = {"early_stopping": EarlyStopping, "ema": Ema}


def result_named(name: str, results: Mapping[str, float], setting: str) -> float:
    if name not in results:
        raise UserError(f"{setting}: validation has no result {name!r}. {suggestion(name, results)}")
    return results[name]


def build_callback(entry: Named, code: Path | None) -> Callback:
    if entry.name not in SHIPPED and ":" not in entry.name:
        raise SettingError(
            ("name",), f"{entry.name!r} is unknown. {suggestion(entry.name, SHIPPED)} Your own is file.py:Class."
        )
    return construct(SHIPPED.get(entry.name) or import_class(entry.name, Callback, code), (), **entry.arguments)
