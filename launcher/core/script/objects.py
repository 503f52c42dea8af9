"""The objects that a script has given to its Session: how each is saved and restored, and what differs by rank."""

import copy
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from launcher.config.section import leaves
from launcher.core.digest import quick_digest
from launcher.core.plain_state import as_plain, check_plain
from launcher.core.script.random_state import GENERATORS
from launcher.core.world import World
from launcher.errors import UserError

States = dict[str, Any]  # by the objects' names


class Objects:
    def __init__(self, given: Mapping[str, Any]) -> None:
        self.given = {name: each for name, each in given.items() if each is not None}
        self.generators = {name: each for name, each in self.given.items() if isinstance(each, GENERATORS)}
        self.stateful = {name: unwrapped(each) for name, each in self.given.items() if name not in self.generators}
        self.loaders = {name: each for name, each in self.stateful.items() if _is_loader(each)}
        self.optimizers = {name: each for name, each in self.stateful.items() if isinstance(each, Optimizer)}
        self._modules = {name: each for name, each in self.stateful.items() if isinstance(each, nn.Module)}
        for name, each in self.stateful.items():
            _check(name, each)

    def states(self) -> States:
        return {name: _state_of(each) for name, each in self.stateful.items()}

    def modes(self) -> dict[str, dict[str, list[str]]]:
        """What is frozen or in eval mode, which no state dict has. An `if epoch == 3` will not set it again."""
        return {
            name: {
                "frozen": [key for key, parameter in module.named_parameters() if not parameter.requires_grad],
                "evaluating": [key for key, part in module.named_modules() if not part.training],
            }
            for name, module in self._modules.items()
        }

    def restore_modes(self, modes: Mapping[str, Mapping[str, list[str]]]) -> None:
        for name in modes.keys() & self._modules.keys():
            frozen, evaluating = set(modes[name]["frozen"]), set(modes[name]["evaluating"])
            for key, parameter in self._modules[name].named_parameters():
                parameter.requires_grad = key not in frozen
            for key, part in self._modules[name].named_modules():
                part.training = key not in evaluating

    def forgotten(self) -> list[str]:
        """What a loop that has updated seems to have left out. It may be inside an object of the script's own."""
        if not self.optimizers:
            return ["an optimizer"]
        others = (each for name, each in self.stateful.items() if name not in self.optimizers)
        if any(hasattr(each, "optimizer") for each in others):
            return []
        scheduled = (name for name, each in self.optimizers.items() if hasattr(each.step, "_wrapped_by_lr_sched"))
        return [f"the scheduler of {name}" for name in scheduled]

    def restore(self, states: States, source: object) -> None:
        if states.keys() != self.stateful.keys():
            raise UserError(
                f"{source} holds {_listed(states)}, but the Session was given {_listed(self.stateful)}. "
                "Give it the same names as before, or start a new run."
            )
        for name, each in self.stateful.items():
            try:
                _restore(each, states[name])
            except (RuntimeError, ValueError, KeyError) as error:
                if isinstance(error, torch.OutOfMemoryError | torch.AcceleratorError):
                    raise
                raise UserError(
                    f"{name} no longer fits {source}. Undo the change to it, or start a new run.\n{error}"
                ) from None


def differences_from_first(states: States, world: World) -> States:
    """What this rank must save beside rank 0's `states`. Under DDP that is little, such as BatchNorm's statistics."""
    if world.size == 1:
        return {}
    own = {name: {key: quick_digest(value) for key, value in _entries(state).items()} for name, state in states.items()}
    first = world.from_first(lambda: own)
    differences: States = {}
    for name, state in states.items():
        if own[name] == first.get(name):
            continue
        if isinstance(state, dict) and own[name].keys() == first.get(name, {}).keys():
            changed = {key: value for key, value in state.items() if own[name][key] != first[name][key]}
            differences[name] = {"changed": as_plain(changed, (name,))}
        else:
            differences[name] = {"whole": as_plain(state, (name,))}
    return differences


def with_differences(first: States, differences: States) -> States:
    states = dict(first)
    for name, difference in differences.items():
        if "whole" in difference:
            states[name] = difference["whole"]
        else:
            states[name] = copy.copy(first[name])  # keeps the versions that a state dict carries
            states[name].update(difference["changed"])
    return states


def unwrapped(each: Any) -> Any:
    """A model without DDP and torch.compile, so that the keys are its own and a later attempt may do without them."""
    while isinstance(each, nn.Module):
        if isinstance(each, DistributedDataParallel | nn.DataParallel):
            each = each.module
        elif "_orig_mod" in each._modules:
            each = each._orig_mod
        else:
            break
    return each


def is_stateful(each: Any) -> bool:
    return hasattr(each, "state_dict") and hasattr(each, "load_state_dict")


def _is_loader(each: Any) -> bool:
    return isinstance(each, Iterable) and is_stateful(each) and not isinstance(each, nn.Module)


def _check(name: str, each: Any) -> None:
    """Refuses now what would otherwise fail at the first save."""
    if isinstance(each, DataLoader):
        if is_stateful(each):
            return  # asking for its state would start its workers
        raise UserError(
            f"{name} is a DataLoader, which has no state to save. Leave it out of the Session, and loop over "
            f"`session.batches({name})`; or use torchdata's StatefulDataLoader."
        )
    if not (is_stateful(each) or isinstance(each, dict | torch.Tensor)):
        raise UserError(
            f"{name} is a {type(each).__name__}, which the Session cannot restore in place. Give it objects with "
            "state_dict() and load_state_dict(), tensors, random generators, or a dict that holds plain values."
        )
    state = _state_of(each)
    sharded = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    if any(isinstance(value, sharded) for _, value in leaves(state)):
        raise UserError(f"{name} is sharded, which a Session cannot save. Save it with torch.distributed.checkpoint.")
    if isinstance(each, dict) and any(isinstance(value, nn.Parameter) for _, value in leaves(each)):
        raise UserError(f"{name} is a dict of parameters, which restoring would replace. Make it an nn.ParameterDict.")
    check_plain(state, (name,))


def _state_of(each: Any) -> Any:
    return each.state_dict() if is_stateful(each) else each


def _restore(each: Any, state: Any) -> None:
    if is_stateful(each):
        each.load_state_dict(state)
    elif isinstance(each, dict):
        each.clear()
        each.update(state)
    else:
        each.detach().copy_(state)


def _entries(state: Any) -> dict[Any, Any]:
    return state if isinstance(state, dict) else {None: state}


def _listed(names: Iterable[str]) -> str:
    return ", ".join(sorted(names)) or "nothing"
