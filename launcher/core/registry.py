"""The one list of a rank's saved state. Checkpoints, resumes and survivors' saves all go by it.

A thing in it is a module, an optimizer, a tensor, a dict, anything with `state_dict` and `load_state_dict`, or a
`State`. In all scopes but `RUN` it is read after every step; if that is dear, see `State`. Survivors can pass on only
small tensors that differ between ranks.
"""

from __future__ import annotations

import inspect
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, is_dataclass
from enum import Enum, auto
from functools import partial
from itertools import chain, repeat
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from launcher.config.section import Key, dotted
from launcher.core import torch_internals
from launcher.core.digest import exact_digest
from launcher.core.nested import INSIDE, as_plain, from_plain, value_at, walk, with_its_gpu, with_value
from launcher.core.torch_internals import is_sharded
from launcher.core.world import World
from launcher.errors import UserError

States = dict[Key, Any]  # in the plain form, by their places in a checkpoint
Differences = list[tuple[Key, Any]]  # what a rank has in place of rank 0's values


class Scope(Enum):
    """Whose state it is. In any scope, each rank saves its own part of a sharded tensor."""

    REPLICATED = auto()  # the same on all ranks
    FIRST_RANK = auto()  # only rank 0's counts, and all get that back
    PER_RANK = auto()  # each rank gets its own back, or rank 0's if their number has changed
    LIKE_FIRST = auto()  # rank 0's, with each rank's own values wherever it has one. Survivors cannot save it
    RUN = auto()  # it describes the run and not a step, so it is read only when a checkpoint is made


@dataclass
class State:
    """How one thing is read and restored. All but `read` and `load` only make that cheaper."""

    read: Callable[[], Any]
    load: Callable[[Any], object] | None = None
    is_copy: bool = False  # `read` gives the plain form, and nothing changes that afterwards
    is_optimizer_state: bool = False
    parameters: Callable[[], Iterable[Tensor]] = tuple  # behind it, which tell the rank's device and its sharding
    places_tensors: bool = False  # `load` brings them to their devices, all but those in a module's extra state
    # Live views of containers. While those hold the same objects, `read` gives the same, but for tensors' values.
    containers: Callable[[], list[Iterable[Any]] | None] = lambda: None
    # The items of what `read` gives, where those change at different rates.
    parts: Mapping[str, State] = field(default_factory=dict)
    # For between steps: the plain form, by an earlier search. A survivor checks that `read` still agrees with it.
    read_quickly: Callable[[], Any] | None = None
    refresh: Callable[[], None] | None = None  # called between steps, before anything is read of it or of its parts


@dataclass(eq=False)
class Entry:
    key: Key
    state: State
    scope: Scope
    is_restored: bool = False

    @property
    def changes_only_in_updates(self) -> bool:
        """A loop that knows an optimizer's state to be replicated makes the updates itself, and says when."""
        return self.state.is_optimizer_state and self.scope is Scope.REPLICATED

    def read(self, device: torch.device) -> Any:
        """The plain form, with the live tensors."""

        def keep(tensor: Tensor, key: Key) -> Any:
            is_placed = self.state.places_tensors and not any(str(name).endswith("_extra_state") for name in key)
            return (
                tensor
                if is_placed or isinstance(tensor, nn.Parameter) or is_sharded(tensor)
                else with_its_gpu(tensor, device)
            )

        return self.state.read() if self.state.is_copy else as_plain(self.state.read(), self.key, keep)


class Registry:
    def __init__(self, world: World) -> None:
        self._world = world
        self.entries: dict[Key, Entry] = {}
        self.changes = 0  # of the list itself

    def register(self, key: Key, thing: Any, scope: Scope) -> None:
        """Under a key that it has already, the new thing takes the old one's place, and is not restored again."""
        is_restored = key in self.entries and self.entries[key].is_restored
        self.entries[key] = Entry(key, state_of(thing), scope, is_restored)
        self.changes += 1

    def parameters(self) -> Iterator[Tensor]:
        return chain.from_iterable(entry.state.parameters() for entry in self.entries.values())

    def sharded_parameters(self) -> list[Tensor]:
        return list(filter(is_sharded, self.parameters()))

    def read(self, *scopes: Scope) -> States:
        device = self._world.device
        return {key: entry.read(device) for key, entry in self.entries.items() if entry.scope in scopes}

    def restore(self, saved: Mapping[str, Any], with_shards: Callable[[Any], Any], source: object) -> None:
        """Gives its state to each thing that has not had it yet, in the order in which they were registered."""
        for entry in list(self.entries.values()):
            if entry.is_restored or entry.state.load is None:
                continue
            entry.is_restored = True
            try:
                entry.state.load(from_plain(with_shards(value_at(saved, entry.key)), self._world.device))
            except (RuntimeError, ValueError, KeyError) as error:
                if isinstance(error, torch.OutOfMemoryError | torch.AcceleratorError | torch.distributed.DistError):
                    raise
                name = dotted(entry.key).removeprefix("objects.")
                raise UserError(
                    f"{name} no longer fits {source}. Undo the change to it, or start a new run.\n{error}"
                ) from None

    def gather_differences(self, states: States) -> list[Differences]:
        """Each rank's, on rank 0. What is alike on all ranks, however large, crosses the network only as a digest."""
        world = self._world
        if world.size == 1:
            return [[]]
        own = {key: state for key, state in states.items() if self.entries[key].scope is Scope.PER_RANK}
        alike = {key: state for key, state in states.items() if self.entries[key].scope is Scope.LIKE_FIRST}
        values = _values_in(assembled(alike))
        digests = {key: exact_digest(value) for key, value in values.items()}
        first, firsts = world.from_first(lambda: (outline(own), digests))
        others = [key for key, digest in digests.items() if firsts.get(key, digest) != digest]
        return world.gather_on_first(
            [] if world.is_first else differences(own, first) + [(key, as_plain(values[key])) for key in others]
        )


def state_of(thing: Any) -> State:
    """For a module, an optimizer, a tensor, a dict, or anything with `state_dict` and `load_state_dict`."""
    if isinstance(thing, State):
        return thing
    if isinstance(thing, nn.Module):
        return _state_of_module(thing)
    if isinstance(thing, Optimizer):
        return _state_of_optimizer(thing)
    if isinstance(thing, torch.amp.GradScaler):
        return State(
            lambda: torch_internals.scaler_state(thing),
            lambda state: torch_internals.load_scaler(thing, state),
            places_tensors=True,
        )
    if is_stateful(thing):
        return State(thing.state_dict, thing.load_state_dict)
    if isinstance(thing, Tensor):
        return State(
            lambda: thing, lambda value: thing.detach().copy_(value), parameters=lambda: [thing], places_tensors=True
        )
    return State(lambda: thing, partial(refilled, thing))


def refilled(old: Any, new: Any) -> Any:
    """`old` with the contents of `new`, at any depth, so that a script's other names for its parts stay good.

    What cannot be changed in place gives way to `new`.
    """
    if isinstance(old, dict) and isinstance(new, dict):
        items = dict(zip(new, _each_refilled([*map(old.get, new)], new.values()), strict=True))
        old.clear()
        for key, value in items.items():
            old[key] = value
    elif type(old) is type(new) and isinstance(old, list | deque):
        values = _each_refilled([*old], new)
        old.clear()
        old.extend(values)
    elif type(old) is type(new) and isinstance(old, set):
        old.clear()
        old.update(new)
    elif type(old) is type(new) and is_dataclass(old) and hasattr(old, "__dict__") and type(old).__hash__ is None:
        refilled(vars(old), vars(new))  # one that can change
    else:
        return new
    return old


def _each_refilled(olds: list[Any], news: Iterable[Any]) -> list[Any]:
    """One that stands in two places, as in `[[]] * 2`, serves neither: those may have parted since."""
    uses = Counter(map(id, olds))
    kept = chain((old if uses[id(old)] == 1 else None for old in olds), repeat(None))
    return list(map(refilled, kept, news))


def is_stateful(thing: Any) -> bool:
    return hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")


def _state_of_module(module: nn.Module) -> State:
    accepted = inspect.signature(module.state_dict).parameters.values()
    keeps_vars = any(each.name == "keep_vars" or each.kind is each.VAR_KEYWORD for each in accepted)
    return State(
        partial(module.state_dict, keep_vars=True)
        if keeps_vars
        else module.state_dict,  # to tell parameters by their class
        module.load_state_dict,
        parameters=module.parameters,
        places_tensors=type(module).state_dict is nn.Module.state_dict,  # an average, say, may hold anything
        containers=lambda: torch_internals.containers_of_module(module),
    )


def parameters_of(optimizer: Optimizer) -> Iterator[Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def _state_of_optimizer(optimizer: Optimizer) -> State:
    attributes = vars(optimizer).values()

    def part(name: str) -> State:
        return State(
            lambda: optimizer.state_dict()[name],
            is_optimizer_state=name == "state",
            places_tensors=True,
            containers=lambda: [
                attributes,
                optimizer.param_groups,
                *(group["params"] for group in optimizer.param_groups),
                *_containers_in(getattr(optimizer, name)),
            ],
        )

    def load(state: dict[str, Any]) -> None:
        """torch makes new groups and tensors, where a script or a CUDA graph may hold the old ones."""
        groups, moments, filled = optimizer.param_groups, optimizer.state, set[int]()
        optimizer.load_state_dict(state)
        if (new := optimizer.param_groups) is not groups and torch_internals.has_usual_state(optimizer):
            for parameter, own in optimizer.state.items():
                _take_tensors(moments.get(parameter), own, filled)
            for old, group in zip(groups, new, strict=True):
                _take_tensors(old, group, filled)
                old.clear()
                old.update(group)
            optimizer.param_groups = groups

    # A schedule changes the groups at every step, and the state is far larger.
    parts = {name: part(name) for name in ("state", "param_groups") if torch_internals.has_usual_state(optimizer)}
    return State(
        optimizer.state_dict,
        load,
        is_optimizer_state=True,
        parameters=partial(parameters_of, optimizer),
        places_tensors=True,
        parts=parts,
    )


def _take_tensors(old: Any, new: Any, filled: set[int]) -> None:
    """Gives `new` the tensors of `old`, with its own values. One that has been `filled` may be shared no longer."""
    for name in old.keys() & new.keys() if isinstance(old, dict) and isinstance(new, dict) else ():
        kept, value = old[name], new[name]
        if type(kept) is type(value) is Tensor and kept.layout is value.layout is torch.strided:
            is_alike = (kept.shape, kept.dtype) == (value.shape, value.dtype)
            if is_alike and (id(kept) not in filled or torch.equal(kept.cpu(), value.cpu())):
                kept.detach().copy_(value)
                new[name] = kept
                filled.add(id(kept))


def _containers_in(value: Any) -> list[Iterable[Any]]:
    found: list[Iterable[Any]] = []

    def visit(each: Any, key: Key) -> Any:
        if isinstance(each, dict | list):
            found.append(each.values() if isinstance(each, dict) else each)
        return INSIDE

    walk(value, visit)
    return found


def assembled(states: States) -> dict[str, Any]:
    whole: dict[str, Any] = {}
    for key, state in states.items():
        whole = with_value(whole, key, state)
    return whole


def _values_in(state: dict[str, Any]) -> dict[Key, Any]:
    """By their places in its dicts, and in its lists of those. None stands for no value."""
    found: dict[Key, Any] = {}

    def visit(value: Any, key: Key) -> Any:
        if isinstance(value, dict) or (isinstance(value, list) and value and isinstance(value[0], dict)):
            return INSIDE
        if value is not None:
            found[key] = value
        return None

    walk(state, visit)
    return found


def outline(value: Any) -> Any:
    """Its dicts, with a digest in place of each other thing."""
    return walk(value, lambda each, key: INSIDE if isinstance(each, dict) else exact_digest(each))


def differences(states: States, first: States) -> Differences:
    """What differs from rank 0's states, of which `first` is the outline."""
    found: Differences = []
    own = outline(states)

    def visit(value: Any, key: Key) -> Any:
        ours, theirs = value_at(own, key), value_at(first, key)
        if ours == theirs:
            return None
        if isinstance(ours, dict) and isinstance(theirs, dict) and ours.keys() == theirs.keys():
            return INSIDE
        found.append(((*key[0], *key[1:]), as_plain(value)))  # type: ignore[misc]
        return None

    for key in states:
        walk(states[key], visit, (key,))  # type: ignore[arg-type]
    return found


def with_differences(saved: dict[str, Any], own: Differences) -> dict[str, Any]:
    for key, value in own:
        saved = with_value(saved, tuple(key), value)
    return saved
