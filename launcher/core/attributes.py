"""What modules, callbacks and datasets keep in attributes, where no state dict looks."""

import random
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from enum import Enum
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler

from launcher.core.digest import exact_digest
from launcher.core.nested import as_plain, from_plain, map_tensors, with_its_gpu
from launcher.core.random_state import Generator, set_state, state_of
from launcher.core.registry import is_stateful
from launcher.core.torch_internals import is_sharded
from launcher.core.world import World
from launcher.errors import UserError

_SCALARS = (type(None), bool, int, float, str, Enum, np.number)
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_GENERATORS = {"Generator": np.random.Generator, "RandomState": np.random.RandomState, "Random": random.Random}
_OF_ANY_MODULE = {*vars(nn.Module()), "_device"}


class Mark(NamedTuple):
    """Tells whether an attribute has changed."""

    owner: Any
    value: Any
    digest: str | None  # None where only the object's identity counts

    def differs_from(self, earlier: "Mark | None") -> bool:
        return earlier is None or (self.digest != earlier.digest if self.digest else self.value is not earlier.value)


Place = tuple[str, str]  # the owner's path, and the attribute's name
Marks = dict[Place, Mark]


class Attributes:
    """Saves each attribute that has changed since this was made and holds plain values, tensors or a random generator.

    It looks inside submodules, datasets, samplers and objects of the script's own classes, and takes the state dict of
    what has one. Data may be too large to compare, so there a list or an array counts only once it has been replaced.
    """

    def __init__(
        self,
        world: World,
        owners: Callable[[], Mapping[str, Any]],
        data: Callable[[], Mapping[str, Any]],
        saved_elsewhere: Callable[[], Iterable[Any]],
        left_out: Collection[str] = (),
    ) -> None:
        self._left_out = _OF_ANY_MODULE.union(left_out)
        self._world, self._owners, self._data, self._saved_elsewhere = world, owners, data, saved_elsewhere
        self._first: Marks = {}
        self._known: dict[str, Any] = {}
        self._changed: set[Place] = set()  # one stays here even if it gets its first value back
        self._gained: set[Place] = set()  # objects that cannot be saved, where there was nothing
        # A frozen teacher or reference model need not be in each checkpoint.
        stateful = {place: mark.value for place, mark in self.marks().items() if _has_state(mark.value)}
        self._first_states = {place: exact_digest(_plain(value)) for place, value in stateful.items()}

    def marks(self) -> Marks:
        marks = {}
        for path, owner, attributes, is_data in self._walk():
            is_new, self._known[path] = self._known.get(path) is not owner, owner
            if is_new:
                self._changed = {place for place in self._changed if place[0] != path}
            for name, value in attributes.items():
                place = path, name
                marks[place] = mark = Mark(owner, value, _digest(value, is_data))
                if is_new:
                    self._first[place] = mark
                elif mark.differs_from(first := self._first.get(place)):
                    was_empty = first is None or first.value is None
                    # What a dataset makes on first use is a cache, and a stream goes on by itself.
                    if mark.digest or (is_data and not was_empty and not isinstance(owner, IterableDataset)):
                        self._changed.add(place)
                    elif was_empty and not _has_state(value):
                        self._gained.add(place)
        return marks

    def state_dict(self, marks: Marks, is_lasting: bool = False) -> dict[str, Any]:
        """In the plain form. A lasting one is a copy, without the objects that have a `state_dict`."""
        for place, mark in () if is_lasting else marks.items():
            is_open = place not in self._changed and _has_state(mark.value)
            if is_open and exact_digest(_plain(mark.value)) != self._first_states.get(place):
                self._changed.add(place)
        values = self.values(marks, self._changed, is_lasting)
        return {"values": values, "gained": sorted(self._gained & marks.keys())}

    def values(self, marks: Marks, places: Collection[Place], is_lasting: bool) -> dict[str, dict[str, Any]]:
        def convert(tensor: Tensor) -> Any:
            marked, values = with_its_gpu(tensor, self._world.device), tensor.detach()
            values = values.to("cpu", copy=True) if is_lasting else values
            return marked | {"values": values} if tensor.is_cuda else values

        found: dict[str, dict[str, Any]] = {}
        for place in sorted(marks.keys() & places):
            value, first = marks[place].value, self._first.get(place)
            if not (is_lasting and _has_state(value)) and (plain := _plain(value, convert)):
                is_in_place = first and first.value is value and not isinstance(value, _SCALARS)
                kind = _kind_of(value) or ("in place" if is_in_place else "assigned")
                found.setdefault(place[0], {})[place[1]] = {"kind": kind, "value": plain[0]}
        return found

    def load(
        self, values: Mapping[str, Mapping[str, Any]], gained: Iterable[Place] = (), is_strict: bool = True
    ) -> None:
        """A flag may stand for an object that was made once and could not be saved. Then it stays as it is."""
        owners = {path: owner for path, owner, _, _ in self._walk()}
        lacking = {path for path, name in gained if getattr(owners.get(path), name, None) is None}
        for path in values.keys() & owners.keys():
            for name, saved in values[path].items():
                value = from_plain(map_tensors(lambda tensor, key: tensor.clone(), saved["value"]), self._world.device)
                if saved["kind"] in ("state", "enum") and _kind_of(getattr(owners[path], name, None)) != saved["kind"]:
                    if is_strict:
                        raise UserError(
                            f"{path}.{name} was made during the training, and a resume cannot make it again to give it "
                            "its state. Make it before the training or at the start of an epoch."
                        )
                elif not (isinstance(value, bool) and path in lacking):
                    _assign(owners[path], name, saved["kind"], value)
                    self._changed.add((path, name))

    def of_datasets(self) -> dict[str, dict[str, Any]]:
        marks = {place: mark for place, mark in self.marks().items() if isinstance(mark.owner, Dataset)}
        return self.values(marks, self._changed, is_lasting=True)

    @contextmanager
    def datasets_as(self, then: Mapping[str, Mapping[str, Any]]) -> Iterator[None]:
        """As `of_datasets` once gave them, for workers that have been started then and have seen no change since."""
        now = {
            place: mark
            for place, mark in self.marks().items()
            if isinstance(mark.owner, Dataset) and place in self._first and mark.value is not self._first[place].value
        }
        for place, mark in now.items():
            vars(mark.owner)[place[1]] = self._first[place].value
        self.load({path: {name: then[path][name] for name in then[path] if (path, name) in now} for path in then})
        yield
        for place, mark in now.items():
            vars(mark.owner)[place[1]] = mark.value

    def _walk(self) -> Iterator[tuple[str, Any, dict[str, Any], bool]]:
        """Each owner's path, itself, its attributes, and whether it is data."""
        waiting = deque((path, each, False) for path, each in self._owners().items())
        waiting += ((path, each, True) for path, each in self._data().items())
        roots = {id(each) for _, each, _ in waiting if each is not None}
        elsewhere, seen = roots | {id(each) for each in self._saved_elsewhere() if each is not None}, set(roots)
        while waiting:
            path, owner, is_data = waiting.popleft()
            if not hasattr(owner, "__dict__") or (is_data and isinstance(owner, Iterable) and is_stateful(owner)):
                continue
            attributes = {
                name: each
                for name, each in _attributes_of(owner)
                if name not in self._left_out and id(_unwrapped(each)) not in elsewhere
            }
            yield path, owner, attributes, is_data
            inside = [(name, each) for name, each in attributes.items() if _is_looked_into(each)]
            for name, each in (*(owner.named_children() if isinstance(owner, nn.Module) else ()), *inside):
                if id(each) not in seen:
                    seen.add(id(each))
                    waiting.append((f"{path}.{name}", each, is_data or isinstance(each, Dataset | Sampler)))


def by_class(objects: Iterable[Any]) -> dict[str, Any]:
    """Names for callbacks, which stay when one of another class is added."""
    named: dict[str, Any] = {}
    for each in objects:
        name = type(each).__name__
        while name in named:
            name += "'"
        named[name] = each
    return named


def _attributes_of(owner: Any) -> Iterator[tuple[str, Any]]:
    yield from vars(owner).items()
    if isinstance(owner, nn.Module):
        yield from ((name, getattr(owner, name, None)) for name in sorted(owner._non_persistent_buffers_set))


def _unwrapped(value: Any) -> Any:
    return getattr(value, "optimizer", value) if isinstance(value, Optimizer) else value


def _is_looked_into(value: Any) -> bool:
    kind: type = type(value)
    is_open = isinstance(value, Dataset | Sampler | SimpleNamespace) or _is_the_scripts_own(kind)
    return is_open and not _has_state(value)


@cache
def _is_the_scripts_own(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None) or _LIBRARIES[0]
    is_ours = kind.__module__.startswith("launcher.") or issubclass(kind, Enum)
    return not is_ours and (kind.__module__ == "__main__" or not file.startswith(_LIBRARIES))


def _has_state(value: Any) -> bool:
    return is_stateful(type(value)) and not isinstance(value, DataLoader | Dataset | Sampler)


def _kind_of(value: Any) -> str | None:
    """Of the things that are saved as something else."""
    if isinstance(value, Generator):
        return f"torch {value.device.type}" if isinstance(value, torch.Generator) else _kind_of_generator(value)
    return "enum" if isinstance(value, Enum) else "state" if _has_state(value) else None


def _kind_of_generator(value: Any) -> str:
    return next(name for name, kind in _GENERATORS.items() if isinstance(value, kind))


def _new_generator(kind: str, state: Any) -> Any:
    if kind == "Generator":
        return np.random.Generator(getattr(np.random, state["bit_generator"])())
    return _GENERATORS[kind]() if kind in _GENERATORS else torch.Generator(kind.removeprefix("torch "))


def _plain(value: Any, convert: Callable[[Tensor], Any] = Tensor.detach) -> list[Any]:
    """A list of its plain form, which is empty if it has none."""

    def of_tensor(tensor: Tensor, key: object) -> Any:
        if (isinstance(tensor, nn.Parameter) and tensor is not value) or tensor.is_meta or is_sharded(tensor):
            raise UserError("It only refers to weights.")
        return convert(tensor)

    if isinstance(value, np.memmap):
        return []
    if isinstance(value, Enum):
        return [value.name]
    state = state_of(value) if isinstance(value, Generator) else value.state_dict() if _has_state(value) else value
    try:
        return [as_plain(state, (), of_tensor)]
    except UserError:
        return []


def _digest(value: Any, is_data: bool) -> str | None:
    if isinstance(value, _SCALARS):
        return repr(value.item() if isinstance(value, np.number) else value)
    if _has_state(value) or (is_data and not isinstance(value, Generator)):
        return None
    return exact_digest(plain) if (plain := _plain(value)) else None


def _assign(owner: Any, name: str, kind: str, value: Any) -> None:
    """In place where it was changed in place, since something else may refer to it."""
    now: Any = getattr(owner, name, None)
    if kind == "state":
        now.load_state_dict(value)
    elif kind == "in place" and isinstance(now, Tensor | np.ndarray) and now.shape == value.shape:
        (now.detach() if isinstance(now, Tensor) else now)[...] = value
    elif kind == "in place" and isinstance(now, dict | set | list | deque):
        now.clear()
        (now.update if isinstance(now, dict | set) else now.extend)(value)
    else:
        if kind == "enum":
            value = type(now)[value]
        elif kind not in ("in place", "assigned"):
            set_state(generator := now if _kind_of(now) == kind else _new_generator(kind, value), value)
            value = generator
        (object.__setattr__ if name in vars(owner) else setattr)(owner, name, value)
