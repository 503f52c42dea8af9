"""torch's own optimizers and schedules, built from the config for each parameter group."""

import inspect
import math
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import lr_scheduler

from launcher.config import schema
from launcher.config.validation import yes_or_no
from launcher.errors import UserError, suggestion
from launcher.training.importing import import_class

_OPTIMIZERS = {
    name.lower(): getattr(torch.optim, name)
    for name in torch.optim.__all__
    if name[0].isupper() and name != "Optimizer"
}
_MOMENTUM = {"momentum", "betas"}
_SCHEDULES = {
    "one_cycle": lr_scheduler.OneCycleLR,
    "cosine": lr_scheduler.CosineAnnealingLR,
    "multi_step": lr_scheduler.MultiStepLR,
    "exponential": lr_scheduler.ExponentialLR,
    "constant": None,
}


class SettingError(UserError):
    """`key` is relative to the config section at fault, so that the caller can add the file and line."""

    def __init__(self, key: tuple[str, ...], problem: str) -> None:
        super().__init__(f"{'.'.join(key)}: {problem}")
        self.key, self.problem = key, problem


class Group:
    """One parameter group's optimizer and schedule."""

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
        kind = _lookup(settings.name, _OPTIMIZERS, torch.optim.Optimizer, ("name",), code)
        arguments = {"lr": settings.lr, **settings.arguments}
        if kind in (torch.optim.AdamW, torch.optim.Adam) and "foreach" not in arguments:
            arguments.setdefault("fused", all(parameter.is_floating_point() for parameter in parameters))
        self.optimizer: torch.optim.Optimizer = construct(kind, (), parameters, **arguments)
        # Such an optimizer skips a bad update on the device, without the host having to ask.
        self.can_skip_on_device = bool(arguments.get("fused")) and kind in (torch.optim.AdamW, torch.optim.Adam)
        self.schedule = self._schedule(settings, total_steps and math.ceil(total_steps / self.period), code)
        self.lr = settings.lr  # of the latest update

    def _schedule(self, settings: schema.Optimizer, length: int | None, code: Path | None) -> Any:
        name, arguments = self.settings.name, self.settings.arguments
        kind = _lookup(name, _SCHEDULES, lr_scheduler.LRScheduler, ("schedule", "name"), code)
        if self.settings.spans_the_run and length is None:
            raise SettingError(
                ("schedule",),
                f"{name} needs the run's length. Set train.epochs or train.steps, "
                "or choose a schedule that needs none, such as constant.",
            )
        if name == "one_cycle" and length:
            if self.settings.warmup_steps:
                raise SettingError(
                    ("schedule", "warmup_steps"), "one_cycle has its own warm-up. Set pct_start instead."
                )
            # Cycling the momentum would overwrite one that the config has set.
            cycles = bool(_MOMENTUM & self.optimizer.defaults.keys()) and not _MOMENTUM & settings.arguments.keys()
            arguments = {
                "max_lr": settings.lr,
                "pct_start": 0.15,
                "cycle_momentum": cycles,
                **arguments,
                "total_steps": length,
            }
            if arguments["pct_start"] in (1, 1 / length) or arguments["pct_start"] * length == 1:
                arguments["pct_start"] *= 1 - 1e-9  # torch divides by zero when a phase has no length
        elif name == "cosine" and length:
            arguments.setdefault("T_max", max(1, length - self.settings.warmup_steps // self.period))
        if (kind is not None and issubclass(kind, lr_scheduler.ReduceLROnPlateau)) != (
            self.settings.monitor is not None
        ):
            raise SettingError(
                ("schedule", "monitor"),
                "ReduceLROnPlateau, and no other schedule, needs this key, such as val/NAME/loss.",
            )
        if kind is None and arguments:
            raise SettingError(("schedule", next(iter(arguments))), "unknown key: constant takes only warmup_steps.")
        return kind and construct(kind, ("schedule",), self.optimizer, **arguments)

    def update(self, step: int, skip: bool) -> None:
        """Applies the gradients of `step`, counted from 0, and moves the schedule on."""
        groups, warmup = self.optimizer.param_groups, self.settings.warmup_steps
        # Scaled for this update only, so that the schedule keeps its own count and values.
        rates = [group["lr"] for group in groups] if step < warmup else []
        for group, rate in zip(groups, rates, strict=False):
            group["lr"] = rate * (step + 1) / warmup
        self.lr = groups[0]["lr"]
        if not skip:
            self.optimizer.step()
        for group, rate in zip(groups, rates, strict=False):
            group["lr"] = rate
        waiting = step < warmup and self.settings.name == "cosine"
        if self.schedule and (step + 1) % self.period == 0 and self.settings.monitor is None and not waiting:
            self.schedule.step()

    def state_dict(self) -> dict[str, Any]:
        return {"optimizer": self.optimizer.state_dict(), "schedule": self.schedule and self.schedule.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.optimizer.load_state_dict(state["optimizer"])
        if self.schedule:
            self.schedule.load_state_dict(state["schedule"])


def build_groups(
    config: schema.Config,
    named: Mapping[str, Iterable[nn.Parameter]],
    total_steps: int | None,
    steps_per_epoch: int,
    code: Path,
) -> dict[str, Group]:
    # A schedule goes on even when a step that was not finite has been skipped.
    warnings.filterwarnings("ignore", message=r"Detected call of `lr_scheduler.step\(\)` before")
    groups: dict[str, Group] = {}
    owners: dict[nn.Parameter, str] = {}
    try:
        check_group_names(config, named)
        for name, settings in config.optimizers.items():
            parameters = list(named[name])
            if not parameters:
                raise UserError(f"The parameter group {name!r} is empty. Give it parameters in parameter_groups().")
            for parameter in parameters:
                if owners.setdefault(parameter, name) != name:
                    raise UserError(
                        f"The groups {owners[parameter]!r} and {name!r} share a parameter. Put it in one only."
                    )
            groups[name] = Group(settings, parameters, total_steps, steps_per_epoch, code)
    except SettingError as error:
        raise UserError(f"optimizers: {error}") from None
    return groups


def check_group_names(config: schema.Config, named: Iterable[str]) -> None:
    for name in config.optimizers.keys() - set(named):
        raise SettingError((name,), f"the job has no such parameter group. {suggestion(name, named)}")
    for name in set(named) - config.optimizers.keys():
        raise SettingError(
            (name,), "the job has this parameter group, but the config has no optimizer for it. Add one."
        )


def _lookup(name: str, known: Mapping[str, Any], base: type, key: tuple[str, ...], code: Path | None) -> Any:
    if name.lower() in known and (base is torch.optim.Optimizer or name in known):
        return known[name.lower()]
    if "." not in name and ":" not in name:
        raise SettingError(key, f"{name!r} is unknown. {suggestion(name, known)} An import path works too.")
    try:
        return import_class(name, base, code)
    except UserError as error:
        raise SettingError(key, str(error)) from None


def construct(kind: type, key: tuple[str, ...], /, *positional: Any, **arguments: Any) -> Any:
    """Builds a class from config keys, and words its objections as errors in the config."""
    accepted = inspect.signature(kind).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values()):
        for name in arguments.keys() - accepted.keys():
            raise SettingError(
                (*key, name), f"unknown key for {kind.__name__}. {suggestion(name, list(accepted)[len(positional) :])}"
            )
    for name, value in arguments.items():
        if name in accepted and isinstance(accepted[name].default, bool):
            arguments[name] = yes_or_no(value)
    try:
        return kind(*positional, **arguments)
    except (TypeError, ValueError, UserError) as error:
        raise SettingError(key, f"{kind.__name__} refuses these settings: {error}") from None
