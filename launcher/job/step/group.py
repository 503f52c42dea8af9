"""One parameter group's optimizer and schedule: built from the config, and steered when `resume` has changed that."""

import inspect
import math
from collections.abc import Mapping
from functools import partial
from operator import methodcaller
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer, lr_scheduler

from launcher.config import schema
from launcher.core.torch_internals import is_sharded, step_quickly
from launcher.job.settings import SettingError, construct, find_class

_OPTIMIZERS = {
    name.lower(): getattr(torch.optim, name)
    for name in torch.optim.__all__
    if name[0].isupper() and name != "Optimizer"
}
_FUSABLE = (torch.optim.AdamW, torch.optim.Adam)

_MOMENTUM = {"momentum", "betas"}
_DECAYS = {
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "sqrt": lambda done: 1 - math.sqrt(done),
}

_SET_BY_SCHEDULES = ("lr", "initial_lr", "max_lr", "min_lr")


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
        is_torchs = kind in _OPTIMIZERS.values()
        self._step = partial(step_quickly if is_torchs else methodcaller("step"), self.optimizer)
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
        if step >= warmup:
            self._step()
            return
        # Scaled for this update only, so that the schedule keeps its own count and values.
        rates = [group["lr"] for group in groups]
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate * (step + 1) / warmup
        self._step()
        for group, rate in zip(groups, rates, strict=True):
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


class WarmupSteadyDecay(lr_scheduler.LRScheduler):
    """Holds the rate until the last `decay_steps`, so the steps before them do not depend on the run's length.

    The warm-up is that of every schedule, which `Group` applies.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        total_steps: int,
        decay_steps: int | None = None,
        decay: str = "linear",
        min_lr: float = 0.0,
    ) -> None:
        if decay not in _DECAYS:
            raise ValueError(f"decay is one of {', '.join(_DECAYS)}")
        if decay_steps is not None and not (decay_steps >= 1 and decay_steps % 1 == 0):
            raise ValueError("decay_steps is a whole number from 1 on")
        if not 0 <= min_lr <= optimizer.defaults["lr"]:
            raise ValueError("min_lr lies between 0 and lr")
        self.total_steps, self.decay, self.min_lr = total_steps, decay, min_lr
        self.decay_steps = schema.decay_length(total_steps, decay_steps)
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        done = (self.last_epoch - (self.total_steps - self.decay_steps)) / self.decay_steps
        if done <= 0:
            return list(self.base_lrs)
        return [self.min_lr + (peak - self.min_lr) * _DECAYS[self.decay](min(done, 1)) for peak in self.base_lrs]


_SCHEDULES = {
    "one_cycle": lr_scheduler.OneCycleLR,
    "cosine": lr_scheduler.CosineAnnealingLR,
    "wsd": WarmupSteadyDecay,
    "multi_step": lr_scheduler.MultiStepLR,
    "exponential": lr_scheduler.ExponentialLR,
    "constant": None,
}


def build_schedule(
    settings: schema.Optimizer, optimizer: Optimizer, length: int | None, period: int, code: Path | None
) -> Any:
    """None for a constant rate. The schedule moves on `length` times in all, once in `period` steps."""
    schedule = settings.schedule
    kind = find_class(schedule.name, _SCHEDULES, lr_scheduler.LRScheduler, ("schedule", "name"), code)
    arguments = schedule.arguments
    if schedule.spans_the_run and length is None:
        raise SettingError(
            ("schedule",),
            f"{schedule.name} needs the run's length. Set train.steps, or train.epochs for data with a length, "
            "or choose a schedule that needs none, such as constant.",
        )
    if schedule.name == "one_cycle" and length:
        arguments = _one_cycle_arguments(settings, optimizer, length)
    elif schedule.name == "cosine" and length:
        arguments.setdefault("T_max", max(1, length - schedule.warmup_steps // period))
    elif schedule.name == "wsd":
        if "total_steps" in arguments:
            raise SettingError(("schedule", "total_steps"), "wsd takes the run's length. Set train.steps instead.")
        arguments["total_steps"] = length
    follows_a_result = kind is not None and issubclass(kind, lr_scheduler.ReduceLROnPlateau)
    if follows_a_result != (schedule.monitor is not None):
        raise SettingError(
            ("schedule", "monitor"), "ReduceLROnPlateau, and no other schedule, needs this key, such as val/NAME/loss."
        )
    if kind is None and arguments:
        raise SettingError(("schedule", next(iter(arguments))), "unknown key: constant takes only warmup_steps.")
    return kind and construct(kind, ("schedule",), optimizer, **arguments)


def _one_cycle_arguments(settings: schema.Optimizer, optimizer: Optimizer, length: int) -> dict[str, Any]:
    if settings.schedule.warmup_steps:
        raise SettingError(("schedule", "warmup_steps"), "one_cycle has its own warm-up. Set pct_start instead.")
    # Cycling the momentum would overwrite one that the config has set.
    cycles = bool(_MOMENTUM & optimizer.defaults.keys()) and not _MOMENTUM & settings.arguments.keys()
    defaults = {"max_lr": settings.lr, "pct_start": 0.15, "cycle_momentum": cycles}
    arguments = {**defaults, **settings.schedule.arguments, "total_steps": length}
    if arguments["pct_start"] in (1, 1 / length) or arguments["pct_start"] * length == 1:
        arguments["pct_start"] *= 1 - 1e-9  # torch divides by zero when a phase has no length
    return arguments


def steer(group: Group, state: Mapping[str, Any], old: schema.Optimizer, new: schema.Optimizer, step: int) -> None:
    """`group` has just been built from `new`. `state` was saved under `old`, after `step` steps."""
    changed = [name for name, value in new.arguments.items() if value != old.arguments.get(name)]
    _refuse_what_would_not_work(group, state, changed, has_new_rate=old.lr != new.lr)
    follows_a_result = new.schedule.monitor is not None
    if group.schedule and not follows_a_result:
        for earlier in range(step):  # the one way to bring any schedule to a step
            group.end_step(earlier)
    schedule = group.schedule and group.schedule.state_dict()
    if follows_a_result:
        schedule = state["schedule"] | {"min_lrs": schedule["min_lrs"]}
    wanted = [
        {name: each[name] for name in (*changed, *_SET_BY_SCHEDULES) if name in each}
        for each in group.optimizer.param_groups
    ]
    group.load_state_dict({**state, "schedule": schedule})
    for index, (each, values) in enumerate(zip(group.optimizer.param_groups, wanted, strict=True)):
        if follows_a_result and old.lr:  # the reductions so far still count
            values["lr"] = max(each["lr"] * (new.lr / old.lr), group.schedule.min_lrs[index])
        each.update(values)


def _refuse_what_would_not_work(group: Group, state: Mapping[str, Any], changed: list[str], has_new_rate: bool) -> None:
    optimizer, kind = group.optimizer, type(group.optimizer).__name__
    now, before = optimizer.param_groups[0], state["optimizer"]["param_groups"][0]
    for name in changed:
        if name not in now:
            raise SettingError((name,), f"{kind} does not keep it in its param_groups, so it cannot change on resume.")
        if name in ("momentum", "betas") and "max_momentum" in now:
            raise SettingError((name,), "the schedule cycles it, and would set it back. Leave it as it was.")
    if has_new_rate and now["lr"] < max(getattr(group.schedule, "min_lrs", [0])):
        raise SettingError(("lr",), "it is below the schedule's min_lr. Lower that too.")
    if isinstance(optimizer, torch.optim.RMSprop) and now["momentum"] and not before["momentum"]:
        raise SettingError(("momentum",), "RMSprop cannot take up a momentum once it has started without. Leave it 0.")
    if isinstance(optimizer, torch.optim.Rprop) and has_new_rate:
        raise SettingError(("lr",), "Rprop reads it only at its first step, so it cannot change on resume.")
