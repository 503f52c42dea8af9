"""One parameter group's optimizer and schedule."""

import inspect
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from launcher.config import schema
from launcher.core.torch_internals import is_sharded
from launcher.job.settings import SettingError, construct, find_class
from launcher.job.step.schedules import build_schedule

_OPTIMIZERS = {
    name.lower(): getattr(torch.optim, name)
    for name in torch.optim.__all__
    if name[0].isupper() and name != "Optimizer"
}
_FUSABLE = (torch.optim.AdamW, torch.optim.Adam)


class Group:
    def __init__(
        self,
        settings: schema.Optimizer,
        parameters: list[nn.Parameter],
        total_steps: int | None,
        steps_per_epoch: int,
        code: Path | None,
    ) -> None:
        self.settings, self.parameters = settings.schedule, parameters
        self.period = steps_per_epoch if self.settings.interval == "epoch" else 1
        if not self.period:
            raise SettingError(("schedule", "interval"), "train_data() has no length that gives an epoch's. Use step.")
        kind = _optimizer_class(settings.name, code)
        arguments = {"lr": settings.lr, **settings.arguments}
        if kind in _FUSABLE and "foreach" not in arguments:
            arguments.setdefault("fused", all(parameter.is_floating_point() for parameter in parameters))
        # torch refuses an empty list, but not an empty group.
        self.optimizer: Any = construct(kind, (), list(parameters) or [{"params": []}], **arguments)
        # Such an optimizer skips a bad update on the device, without the host having to ask.
        self.can_skip_on_device = (
            bool(arguments.get("fused")) and kind in _FUSABLE and not any(map(is_sharded, parameters))
        )
        # Schedule-free optimizers hold one set of weights for training and another for evaluation.
        self.has_modes = all(callable(getattr(self.optimizer, name, None)) for name in ("train", "eval"))
        length = total_steps and math.ceil(total_steps / self.period)
        self.schedule = build_schedule(settings, self.optimizer, length, self.period, code)
        self.lr = settings.lr  # of the latest step

    def add(self, parameter: nn.Parameter) -> None:
        """It joins the schedule where that stands."""
        self.parameters.append(parameter)
        self.optimizer.param_groups[0]["params"].append(parameter)

    def keep_only(self, present: set[nn.Parameter]) -> None:
        for parameter in set(self.parameters) - present:
            self.optimizer.state.pop(parameter, None)
        for members in (self.parameters, *(group["params"] for group in self.optimizer.param_groups)):
            members[:] = [parameter for parameter in members if parameter in present]

    def update(self, step: int) -> None:
        """Applies the gradients of `step`, counted from 0."""
        groups, warmup = self.optimizer.param_groups, self.settings.warmup_steps
        # Scaled for this update only, so that the schedule keeps its own count and values.
        rates = [group["lr"] for group in groups] if step < warmup else []
        for group, rate in zip(groups, rates, strict=False):
            group["lr"] = rate * (step + 1) / warmup
        self.optimizer.step()
        for group, rate in zip(groups, rates, strict=False):
            group["lr"] = rate

    def end_step(self, step: int) -> None:
        """Moves the schedule on, however many updates the step has had."""
        rate, warmup = self.optimizer.param_groups[0]["lr"], self.settings.warmup_steps
        self.lr = rate * (step + 1) / warmup if step < warmup else rate
        waiting = step < warmup and self.settings.name == "cosine"
        if self.schedule and (step + 1) % self.period == 0 and self.settings.monitor is None and not waiting:
            self.schedule.step()

    def state_dict(self) -> dict[str, Any]:
        return {"optimizer": self.optimizer.state_dict(), "schedule": self.schedule_state()}

    def schedule_state(self) -> dict[str, Any] | None:
        return self.schedule and self.schedule.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.optimizer.load_state_dict(state["optimizer"])
        if self.schedule:
            self.schedule.load_state_dict(state["schedule"])


def _optimizer_class(name: str, code: Path | None) -> Any:
    kind = _OPTIMIZERS.get(name.lower()) or find_class(name, _OPTIMIZERS, torch.optim.Optimizer, ("name",), code)
    closure = inspect.signature(kind.step).parameters.get("closure")
    if closure and closure.default is closure.empty:
        raise SettingError(
            ("name",),
            f"{kind.__name__} needs a closure, to compute the loss several times a step, and a Job computes it once. "
            "Choose another optimizer, or write the loop yourself with launcher.Session.",
        )
    return kind
