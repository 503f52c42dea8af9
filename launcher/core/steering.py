"""Gives a script's restored optimizers the settings that `resume RUN optimizers.NAME.KEY=...` has asked for."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import CyclicLR, LRScheduler

from launcher.config.schema import STEERABLE
from launcher.errors import UserError

# Marks in a param group, so that every kind of checkpoint keeps them.
_APPLIED = "launcher_settings"
_WITHOUT_DECAY = "launcher_without_decay"

_RATES_OF_GROUPS = ("lr", "initial_lr", "max_lr", "min_lr")
_RATES_OF_SCHEDULERS = ("base_lrs", "max_lrs", "_last_lr", "eta_min")


class SteeredOptimizer:
    def __init__(self, name: str, optimizer: Optimizer, candidates: Iterable[Any]) -> None:
        """The optimizer's schedulers are looked for among the `candidates`."""
        self.name, self._optimizer = name, _unwrapped(optimizer, "optimizer")
        schedulers = (part for each in candidates for part in _parts_of(_unwrapped(each, "scheduler")))
        self._schedulers = [
            each for each in dict.fromkeys(schedulers) if _unwrapped(each.optimizer, "optimizer") is self._optimizer
        ]

    def settings(self) -> list[str]:
        """The names of the settings that `resume` can change."""
        first = self._optimizer.param_groups[0]
        names = {name for name in STEERABLE if name in first}
        if "initial_lr" in first and not self._schedulers:  # a scheduler that is out of reach would set it back
            names.discard("lr")
        if "max_momentum" in first:  # the scheduler cycles it
            names -= {"momentum", "betas"}
        if "centered" in first and not first.get("momentum"):  # RMSprop would lack the buffer
            names.discard("momentum")
        return sorted(names)

    def apply(self, settings: Mapping[str, Any], remark: Callable[[str], None]) -> None:
        """Applies the settings that are new since the checkpoint. The script may have moved on from earlier ones."""
        groups = self._optimizer.param_groups
        applied = groups[0].get(_APPLIED, {})
        new = {name: value for name, value in settings.items() if value != applied.get(name)}
        for name, value in new.items():
            if name not in self.settings():
                raise UserError(f"optimizers.{self.name}.{name} cannot change any more. {self._undo(name)}")
            if name == "lr":
                self._set_rate(value)
                continue
            for group in self._decaying_groups() if name == "weight_decay" else groups:
                group[name] = tuple(value) if isinstance(value, list) else value
        groups[0][_APPLIED] = dict(settings)
        self._watch([name for name in settings if name != "lr" or not self._schedulers], new, remark)

    def _set_rate(self, rate: float) -> None:
        """Sets the first group's rate, or its schedule's peak. All the other rates keep their ratio to that."""
        groups = self._optimizer.param_groups
        peak = groups[0].get("max_lr", groups[0].get("initial_lr", groups[0]["lr"]))
        peak = next((each.max_lrs[0] for each in self._schedulers if isinstance(each, CyclicLR)), peak)
        if not peak:
            raise UserError(f"optimizers.{self.name}.lr: the rate is 0, which cannot be scaled. {self._undo('lr')}")

        def scaled(value: Any) -> Any:
            return [scaled(each) for each in value] if isinstance(value, list) else rate * (value / peak)

        for group in groups:
            group.update({name: scaled(group[name]) for name in _RATES_OF_GROUPS if name in group})
        for state in map(vars, self._schedulers):
            state.update({name: scaled(state[name]) for name in _RATES_OF_SCHEDULERS if name in state})

    def _decaying_groups(self) -> list[dict[str, Any]]:
        """The groups that take a new weight decay: not those in which the script keeps biases and norms without one."""
        groups = self._optimizer.param_groups
        has_any = any(group["weight_decay"] for group in groups)
        for group in groups:
            group.setdefault(_WITHOUT_DECAY, has_any and not group["weight_decay"])
        return [group for group in groups if not group[_WITHOUT_DECAY]]

    def _watch(self, names: list[str], new: Collection[str], remark: Callable[[str], None]) -> None:
        """Reports at the next updates if the script sets one of these values itself, which would undo the change."""
        expected = {name: self._optimizer.param_groups[0][name] for name in names}
        untried = set(new)

        def check(optimizer: Optimizer, arguments: Any, keywords: Any) -> None:
            for name in [name for name, value in expected.items() if optimizer.param_groups[0][name] != value]:
                if name in untried:
                    raise UserError(
                        f"optimizers.{self.name}.{name} has no effect, since the script sets it too. "
                        f"Change it there, through command.words or --new-code. {self._undo(name)}"
                    )
                del expected[name]
                remark(f"The script has set {name} itself since, so optimizers.{self.name}.{name} no longer holds.")
            untried.clear()

        if expected:
            self._optimizer.register_step_pre_hook(check)

    def _undo(self, name: str) -> str:
        return f"To go on, resume with optimizers.{self.name}.{name}=null."


def _unwrapped(each: Any, attribute: str) -> Any:
    """The optimizer or scheduler inside the wrappers of Accelerate and Fabric."""
    while hasattr(each, attribute):
        each = getattr(each, attribute)
    return each


def _parts_of(each: Any) -> list[LRScheduler]:
    if not isinstance(each, LRScheduler):
        return []
    return [each, *(part for inner in getattr(each, "_schedulers", ()) for part in _parts_of(inner))]
