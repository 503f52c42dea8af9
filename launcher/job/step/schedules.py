"""The schedules, built from the config."""

import math
from pathlib import Path
from typing import Any

from torch.optim import Optimizer, lr_scheduler

from launcher.config import schema
from launcher.job.settings import SettingError, construct, find_class

_MOMENTUM = {"momentum", "betas"}
_DECAYS = {
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "sqrt": lambda done: 1 - math.sqrt(done),
}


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
