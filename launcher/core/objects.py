"""The objects that a script has given to its Session: what they are, and what the loop has to know of them."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from itertools import chain
from typing import Any
from weakref import WeakSet

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader

from launcher.core.digest import exact_digest
from launcher.core.nested import as_plain, tensors_in
from launcher.core.optimizers import FirstSettings, UnsavedOptimizers, left_out, state_of_some
from launcher.core.owners import unwrapped
from launcher.core.random_state import Generator
from launcher.core.registry import Scope, State, is_stateful, parameters_of, state_of
from launcher.core.script import ScriptRank
from launcher.core.torch_internals import has_started, own_part
from launcher.errors import UserError

MAX_ACCUMULATION_STEPS = 1024  # past this, gradients are taken to be left over


class Objects:
    def __init__(self, given: Mapping[str, Any]) -> None:
        self.given = {name: each for name, each in given.items() if each is not None and not _has_no_state(each)}
        self.generators = {name: each for name, each in self.given.items() if isinstance(each, Generator)}
        self.stateful = {name: unwrapped(each) for name, each in self.given.items() if name not in self.generators}
        self.loaders = {name: each for name, each in self.stateful.items() if is_loader(each)}
        self.optimizers = {name: each for name, each in self.stateful.items() if isinstance(each, Optimizer)}
        self.modules = {name: each for name, each in self.stateful.items() if isinstance(each, nn.Module)}
        self.states = {name: _checked_state(name, each) for name, each in self.stateful.items()}
        self._found, self.first_settings = left_out(self.given.values()), FirstSettings(self.optimizers)
        found = {f"found {name}": each for name, each in self._found.items() if isinstance(each, Optimizer)}
        self.updates = Updates(self.optimizers | found)
        self.all_saved = [*self.stateful.values(), *self._found.values()]

    def register(self, rank: ScriptRank) -> None:
        rank.register("objects", State(dict), Scope.RUN)
        for name, state in self.states.items():
            rank.register(("objects", name), state, Scope.PER_RANK)
        rank.register("found", state_of_some(self._found), Scope.PER_RANK)
        rank.register("first_settings", self.first_settings.state(), Scope.REPLICATED)
        saved, registry = (*self.optimizers.values(), *self._found.values()), rank.registry
        self.unsaved_optimizers = UnsavedOptimizers(saved, registry.parameters, lambda: registry.read(Scope.PER_RANK))

    def steer(self, rank: ScriptRank) -> None:
        """Once they are restored, and the rank has begun."""
        rank.steer(self.optimizers, self.all_saved)
        if rank.has_same_ranks and (command := rank.config.command):  # on other ranks, a script may scale its rate
            self.first_settings.refuse_if_ignored(
                {name: each.model_dump() for name, each in command.optimizers.items()}
            )

    def forgotten(self) -> list[str]:
        """Schedulers that are out of sight. One may be inside an object of the script's own."""
        if any(hasattr(each, "optimizer") for each in self.all_saved if not isinstance(each, Optimizer)):
            return []
        scheduled = (name for name, each in self.optimizers.items() if hasattr(each.step, "_wrapped_by_lr_sched"))
        return [f"the scheduler of {name}" for name in scheduled]


class Updates:
    """Watches the optimizers for gradients that are still to be used.

    While none updates, a save waits for the next update. If only some have, the gradients of the others are saved.
    An update that calls no hook, as in a CUDA graph, shows in the optimizer's state.
    """

    def __init__(self, optimizers: Mapping[str, Optimizer]) -> None:
        self._optimizers = optimizers
        self._updating: list[Optimizer] = []  # in this step
        self.updated: list[Optimizer] = []  # in the last
        self._seen = WeakSet(optimizers.values())  # with those inside other objects, once they have updated
        self._restored: Mapping[str, Mapping[int, torch.Tensor]] | None = None  # until the next step
        self._steps_without_update = self._steps_with_update = 0
        self._samples: list[list[Any]] = []  # of the optimizers, after the first and the last two steps without one

    @property
    def has_updated_in_this_step(self) -> bool:
        return bool(self._updating)

    def watching(self) -> AbstractContextManager[Any]:
        return register_optimizer_step_post_hook(self._note)  # on all optimizers, so on wrapped ones too

    def end_step(self) -> bool:
        """Returns whether this step has made the first update."""
        if self._updating != self.updated:
            self._seen.update(self._updating)
        self.updated, self._updating, self._restored = self._updating, [], None
        if not self.updated:
            self._steps_without_update += 1
            del self._samples[1:-1]
            self._samples.append([*map(_sample_of, self._optimizers.values())])
            if self._steps_without_update == MAX_ACCUMULATION_STEPS and self._have_moved_since(0):
                self._steps_without_update, self._samples = 1, self._samples[-2:]
            return False
        self._steps_without_update, self._samples = 0, []
        self._steps_with_update += 1
        return self._steps_with_update == 1

    def may_be_accumulating(self) -> bool:
        """As `is_accumulating`, without making the host wait for the values."""
        return bool(self._steps_without_update and self._gradients())

    def is_accumulating(self) -> bool:
        """Whether the last step has left gradients that are still to be used. A checkpoint would lose them."""
        is_left = any(gradient.is_sparse or gradient.any() for gradient in self._gradients())
        return is_left and not self._have_moved_since(-2)

    def _have_moved_since(self, index: int) -> bool:
        pairs = [*zip(self._samples[index], self._samples[-1], strict=True)] if self._samples[1:] else []
        return bool(pairs) and all(exact_digest(then) != exact_digest(now) for then, now in pairs)

    def _gradients(self) -> list[torch.Tensor]:
        if not 0 < self._steps_without_update < MAX_ACCUMULATION_STEPS:
            return []
        parameters = chain.from_iterable(map(parameters_of, self._seen))
        return [parameter.grad for parameter in parameters if parameter.grad is not None]

    @property
    def has_several(self) -> bool:
        return len(self._optimizers) > 1

    def state_dict(self) -> Mapping[str, Mapping[int, torch.Tensor]]:
        if self._restored:
            return self._restored
        updated = {id(each) for optimizer in self.updated for each in parameters_of(optimizer)}  # it may be wrapped
        return {
            name: {
                index: each.grad
                for index, each in enumerate(parameters_of(optimizer))
                if each.grad is not None and updated and id(each) not in updated
            }
            for name, optimizer in self._optimizers.items()
        }

    def load_state_dict(self, gradients: Mapping[str, Mapping[int, torch.Tensor]]) -> None:
        self._restored = gradients
        for name, optimizer in self._optimizers.items():
            for index, parameter in enumerate(parameters_of(optimizer)):
                if index in gradients.get(name, ()):
                    parameter.grad = gradients[name][index].to(parameter.device)

    def _note(self, optimizer: Optimizer, arguments: Any, keywords: Any) -> None:
        self._updating.append(optimizer)


def _sample_of(optimizer: Optimizer) -> list[torch.Tensor]:
    """A few values of its state, such as Adam's count of steps."""
    kept = tensors_in(next(iter(optimizer.state.values()), {})).values()
    dense = [each for each in kept if each.layout is torch.strided]
    return [torch.atleast_1d(own_part(each))[:1].clone() for each in dense[:1]]


def _has_no_state(each: Any) -> bool:
    """A plain DataLoader, which is followed whether or not the Session has it. Accelerate's wraps one."""
    return isinstance(each, DataLoader) and not is_stateful(getattr(each, "base_dataloader", each))


def is_loader(each: Any) -> bool:
    return isinstance(each, Iterable) and is_stateful(each) and not isinstance(each, nn.Module)


def _checked_state(name: str, each: Any) -> State:
    """Refuses now what would otherwise fail at the first save."""
    if isinstance(each, DataLoader):
        loader: Any = each
        return State(
            lambda: loader.state_dict() if has_started(loader) else None,
            lambda state: state and loader.load_state_dict(state),
        )
    if not (is_stateful(each) or isinstance(each, dict | torch.Tensor)):
        raise UserError(
            f"{name} is a {type(each).__name__}, which the Session cannot restore in place. Give it objects with "
            "state_dict() and load_state_dict(), tensors, random generators, or a dict that holds plain values."
        )
    state = state_of(each)
    tensors = tensors_in(as_plain(state.read(), (name,), lambda tensor, key: tensor)).values()
    if isinstance(each, dict) and any(isinstance(tensor, nn.Parameter) for tensor in tensors):
        raise UserError(f"{name} is a dict of parameters, which restoring would replace. Make it an nn.ParameterDict.")
    return state
