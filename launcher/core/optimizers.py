"""A script's optimizers: none that trains may be left out of a checkpoint, and no new setting may be ignored."""

import sys
import traceback
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from launcher.config.schema import STEERABLE
from launcher.core.digest import exact_digest
from launcher.core.nested import tensors_in
from launcher.core.owners import identity
from launcher.core.registry import State, parameters_of, state_of
from launcher.errors import UserError

_LAUNCHER = str(Path(__file__).parents[1])


def left_out(given: Iterable[Any]) -> dict[str, Any]:
    """The optimizers, schedulers and scalers in the variables of the script's function that are not among `given`."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    variables = next(frame for frame in frames if not frame.f_code.co_filename.startswith(_LAUNCHER)).f_locals
    known, kinds = set(map(identity, given)), Optimizer | LRScheduler | torch.amp.GradScaler
    return {name: each for name, each in variables.items() if isinstance(each, kinds) and identity(each) not in known}


def state_of_some(things: Mapping[str, Any]) -> State:
    """Of things that the script need not have in every attempt."""
    states = {name: state_of(each) for name, each in things.items()}

    def load(saved: Mapping[str, Any]) -> None:
        for name, state in states.items():
            if name in saved and state.load:
                state.load(saved[name])

    def read() -> dict[str, Any]:
        return {name: state.read() for name, state in states.items()}

    return State(read, load, is_copy=not states, places_tensors=True, parts=states)


class UnsavedOptimizers:
    """Refuses one that trains the saved parameters in more than one step, with state that no checkpoint would hold."""

    def __init__(
        self, saved: Iterable[Any], parameters: Callable[[], Iterable[Tensor]], read_all: Callable[[], Any]
    ) -> None:
        self._parameters, self._read_all = parameters, read_all
        self._steps: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()  # in which each has updated, up to 2
        self._known = {id(each): each for each in saved}

    def check(self, updated: Iterable[Optimizer]) -> None:
        """After a step in which these have."""
        for optimizer in set(updated):
            if id(optimizer) in self._known:
                continue
            self._steps[optimizer] = self._steps.get(optimizer, 0) + 1
            if self._steps[optimizer] == 2 and self._is_lost(optimizer):
                raise UserError(
                    f"The loop trains with a {type(optimizer).__name__} that the Session was not given, so a resume "
                    "would lose its state. Make every optimizer before the Session, also one for a later phase."
                )

    def _is_lost(self, optimizer: Optimizer) -> bool:
        own = list(tensors_in(list(optimizer.state.values())).values())
        if not own or set(map(id, parameters_of(optimizer))).isdisjoint(map(id, self._parameters())):
            return False
        # It may be inside an object that was given.
        probe = max(own, key=Tensor.numel)
        alike = (each for each in tensors_in(self._read_all()).values() if each.shape == probe.shape)
        return exact_digest(probe) not in map(exact_digest, alike)


class FirstSettings:
    """What the script gives its optimizers as it makes them. Restoring them undoes any change to that."""

    def __init__(self, optimizers: Mapping[str, Optimizer]) -> None:
        self._optimizers = optimizers
        self._now = {name: _settings_of(optimizer) for name, optimizer in optimizers.items()}
        self._saved = self._now

    def state(self) -> State:
        return State(lambda: self._now, lambda saved: setattr(self, "_saved", saved), is_copy=True)

    def refuse_if_ignored(self, steered: Mapping[str, Any]) -> None:
        """Call it once they are restored. The script may yet set a value again itself, until the first update.

        `steered` has the settings that `resume` has given, by the optimizer's name.
        """
        for name, optimizer in self._optimizers.items():
            given = steered.get("default" if len(self._optimizers) == 1 else name, {})
            restored = _settings_of(optimizer)
            changed = {
                (index, key): (before[key], now[key], restored[index][key])
                for index, (before, now) in enumerate(zip(self._saved.get(name, ()), self._now[name], strict=False))
                for key in before.keys() & now.keys() & restored[index].keys()
                if given.get(key) is None and now[key] not in (before[key], restored[index][key])
            }
            if changed:
                _refuse_at_the_first_update(optimizer, "default" if len(self._optimizers) == 1 else name, changed)


def _settings_of(optimizer: Optimizer) -> list[dict[str, Any]]:
    """Under a scheduler, `lr` is the rate that it starts from."""
    groups = [group | {"lr": group.get("initial_lr", group.get("lr"))} for group in optimizer.param_groups]
    return [{key: group[key] for key in STEERABLE if type(group.get(key)) in (int, float, tuple)} for group in groups]


def _refuse_at_the_first_update(optimizer: Any, name: str, changed: Mapping[tuple[int, str], tuple[Any, ...]]) -> None:
    def check(optimizer: Optimizer, arguments: Any, keywords: Any) -> None:
        for (index, key), (before, now, restored) in pending.items():
            if _settings_of(optimizer)[index][key] == restored:  # the script has not set it again itself
                raise UserError(
                    f"The script now makes its optimizer with {key}={now}, not {before}, but the checkpoint "
                    f"undoes that. To change it, resume with optimizers.{name}.{key}={now}."
                )
        pending.clear()

    pending = dict(changed)
    while hasattr(optimizer, "optimizer"):  # Accelerate's and Fabric's wrappers
        optimizer = optimizer.optimizer
    optimizer.register_step_pre_hook(check)
