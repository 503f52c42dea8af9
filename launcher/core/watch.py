"""Follows variables and attributes from step to step, cheaply enough for survivors' saves."""

import gc
import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import is_dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.data import DataLoader

from launcher.core.attributes import Attributes, Place, Values, name_of
from launcher.core.nested import tensors_in
from launcher.core.owners import MAX_ITEMS, Namespace, Owner, get, has_state
from launcher.core.plain_values import KINDS, SCALARS
from launcher.core.random_state import Generator, pack
from launcher.core.rank import Rank
from launcher.core.registry import State
from launcher.core.replacements import Replacements
from launcher.core.torch_internals import structure_of
from launcher.runs.events import write_kept

SMALL_BYTES = 2**20
SMALL_ARRAY_BYTES = 2**14

_TENSORS, _PARTS = "with tensors", "parts"
NOTHING: dict[str, Any] = {"values": {}, "unsaved": {}, _TENSORS: {}, "unseen": {}}


class Look:
    """Tells that containers hold the same objects, and that readers give the same numbers."""

    def __init__(self, containers: list[Any], readers: list[Callable[[], Any]]) -> None:
        self.containers, self.readers = containers, readers
        self._objects, self._numbers = gc.get_referents(*containers), [*map(operator.call, readers)]

    def holds(self) -> bool:
        objects = gc.get_referents(*self.containers)
        is_alike = len(objects) == len(self._objects) and all(map(operator.is_, objects, self._objects))
        return is_alike and [*map(operator.call, self.readers)] == self._numbers


class Watch:
    """After each step it reads what has changed before, and takes one look at all the rest.

    That look misses a change through `.data`, and one inside a large array or list. A save compares all values, and so
    do a survivor and `check`.
    """

    def __init__(self, rank: Rank, attributes: Attributes) -> None:
        self._rank, self._attributes = rank, attributes
        self._values: Values = {}
        self._with_tensors: Values = {}
        self._kept: list[str] = []
        self.replacements = Replacements(attributes)
        self._has_stepped = False
        self._inside: dict[Place, Look] = {}
        self.search()

    def state(self, before: Callable[[], object] = tuple) -> State:
        """`before` brings the owners up to date. Restoring is left to `load`."""

        def refresh() -> None:
            before()
            self.refresh()

        parts = {
            "values": State(lambda: self._values, is_copy=True),
            "unsaved": State(lambda: self._unsaved, is_copy=True),
            _TENSORS: State(lambda: self._with_tensors, containers=lambda: [self._with_tensors.values()]),
            "unseen": State(self._unseen, read_quickly=dict),
        }
        return State(self._read, parts=parts, refresh=refresh)

    def has_changed(self) -> bool:
        """Whether anything has that had not before."""
        try:
            bindings = [*chain.from_iterable(map(operator.call, self._getters))]
        except (KeyError, AttributeError, IndexError):
            return True
        return not (all(map(operator.is_, bindings, self._bindings)) and self._all.holds())

    def refresh(self) -> None:
        if self.has_changed() or (self._changing and not self._read_changing()):
            self.search()

    def load(self, saved: Mapping[str, Any], is_strict: bool = True) -> None:
        """It takes the plain form."""
        unsaved = dict(saved["unsaved"])
        self.replacements.expect(unsaved.pop(_PARTS, ()))
        self._attributes.load(_joined(saved["values"], saved[_TENSORS]), **unsaved, is_strict=is_strict)
        self._inside = {}
        self.search()

    def copy(self) -> dict[str, Any]:
        """What is small, as it is now. Of the rest it has only the names, for `completed`."""
        self.refresh()
        values: Values = {}
        others = []
        for place, owner in self._changing:
            value = get(owner, place[1])
            is_small = (
                not has_state(value) and _bytes_in(self._attributes.saved_form(place, value, False)) <= SMALL_BYTES
            )
            if not is_small:
                others.append(place)
            elif saved := self._attributes.saved_form(place, value, is_lasting=True):
                values.setdefault(place[0], {})[place[1]] = saved
        return {"values": values, "unsaved": self._unsaved, "others": others}

    def check(self) -> None:
        """It acts only after an attempt's first step, by which a set-up has been made again."""
        if not self._has_stepped:
            self._has_stepped = True
            self.search()
            self.replacements.refuse_lacking(is_last=False)
            self._attributes.state_dict(self._attributes.marks())
            self.search()

    def check_at_end(self) -> None:
        if self._has_stepped:
            self.search()
            self.replacements.refuse_lacking(is_last=True)

    def _read(self) -> dict[str, Any]:
        self.search()  # first, since only this can take a new object's state for its first
        state = self._attributes.state_dict(self._attributes.marks())
        self.search()
        kept = sorted(name_of((path, name)) for path, names in state["values"].items() for name in names)
        if self._rank.world.is_first and kept != self._kept:
            write_kept(self._rank.run, kept)
            self._kept = kept
        return {"values": self._values, "unsaved": self._unsaved, _TENSORS: self._with_tensors, "unseen": {}}

    def _unseen(self) -> dict[str, None]:
        """From a survivor's thread. What has changed in plain sight has done so since the last step."""
        places = (place for place, look in list(self._inside.items()) if look.holds())
        names = [name_of(place) for place in places if self._attributes.has_changed_in_place(place)]
        return dict.fromkeys([*names, *map(name_of, self.replacements.changed_loaders())])

    def search(self) -> None:
        attributes = self._attributes
        attributes.changed.update(place for place, look in self._inside.items() if not look.holds())
        marks = attributes.marks(is_thorough=False)
        owners, attributes.walked = attributes.walked, []
        self._changing = [(place, marks[place].owner) for place in sorted(attributes.changed & marks.keys())]
        self._inside = {
            place: look_inside(mark.value)
            for place, mark in marks.items()
            if place not in attributes.changed
            and (mark.digest or mark.has_state)
            and not isinstance(mark.value, SCALARS)
        }
        self._getters = [getter for owner in owners if (getter := _getter(owner, attributes.changed))]
        self._bindings = [*chain.from_iterable(map(operator.call, self._getters))]
        sizes = [_contents(owner.thing).__len__ for owner in owners]
        looks = self._inside.values()
        dicts, count_hooks = structure_of([each.thing for each in owners if isinstance(each.thing, nn.Module)])
        self._all = Look(
            [*dicts, *(each for look in looks for each in look.containers)],
            [*sizes, count_hooks, *(each for look in looks for each in look.readers)],
        )
        self.replacements.look(marks, owners)
        self._unsaved = attributes.unsaved() | ({_PARTS: parts} if (parts := self.replacements.state()) else {})
        self._unsaveable: set[Place] | None = None
        self._read_changing()

    def _read_changing(self) -> bool:
        """Returns whether that is all there is to note."""
        values: Values = {}
        with_tensors: Values = {}
        unsaveable, has_other_flags = set(), False
        for place, owner in self._changing:
            path, name = place
            if type(value := get(owner, name)) in (int, float):
                values.setdefault(path, {})[name] = {"kind": "assigned", "value": value}
            elif not _has(owner, name) or not (saved := self._attributes.saved_form(place, value, False)):
                unsaveable.add(place)
            else:
                is_with_tensors = not isinstance(value, SCALARS) and tensors_in(saved)
                (with_tensors if is_with_tensors else values).setdefault(path, {})[name] = saved
                has_other_flags |= isinstance(value, bool) and self._values.get(path, {}).get(name) != saved
        self._values = values
        self._with_tensors.clear()
        self._with_tensors.update(with_tensors)
        earlier, self._unsaveable = self._unsaveable, unsaveable
        return earlier in (None, unsaveable) and not has_other_flags


def completed(copy: Mapping[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
    """What `Watch.copy` gave, with what it left out as that was `later`."""
    values = _joined(later["values"], later[_TENSORS])
    others: Values = {}
    for path, name in copy["others"]:
        if name in values.get(path, ()):
            others.setdefault(path, {})[name] = values[path][name]
    return {"values": copy["values"], "unsaved": copy["unsaved"], _TENSORS: others}


def by_name(saved: Mapping[str, Any]) -> dict[str, Any]:
    """The values alone."""
    values = _joined(saved["values"], saved[_TENSORS])
    return {name_of((path, name)): each["value"] for path in values for name, each in values[path].items()}


def without_generators(saved: Mapping[str, Any]) -> dict[str, Any]:
    """On another number of ranks, each keeps its own seeds."""

    def others(values: Values) -> Values:
        return {path: {name: each for name, each in values[path].items() if each["kind"] in KINDS} for path in values}

    return {**saved, "values": others(saved["values"]), _TENSORS: others(saved[_TENSORS])}


def _joined(some: Values, others: Values) -> Values:
    return {path: some.get(path, {}) | others.get(path, {}) for path in some.keys() | others.keys()}


def _bytes_in(plain: Any) -> int:
    return sum(each.numel() * each.element_size() for each in tensors_in(plain).values())


def _contents(owner: Any) -> Any:
    return owner if isinstance(owner, dict | list | tuple) else vars(owner)


def _has(owner: Any, name: str) -> bool:
    return not isinstance(owner, Namespace) or name in vars(owner)


def _getter(owner: Owner, changed: set[Place]) -> Callable[[], Iterable[Any]] | None:
    """Of what has not changed. An iterator's pass must end when the script drops it."""
    contents = _contents(owner.thing)
    names = [
        int(name) if isinstance(contents, list | tuple) else name
        for name, value in owner.attributes.items()
        if (owner.path, name) not in changed and not isinstance(value, Iterator | DataLoader)
    ]
    names = [name for name in names if isinstance(name, int) or name in contents]
    return partial(operator.itemgetter(*names, names[0]), contents) if names else None


def look_inside(value: Any) -> Look:
    """It shows a change in place."""
    containers: list[Any] = []
    readers: list[Callable[[], Any]] = []
    waiting, room = deque([value]), MAX_ITEMS
    if has_state(value):
        waiting = deque(tensors_in(value.state_dict()).values())
        containers.append(getattr(value, "__dict__", {}))
    while waiting:
        each = waiting.popleft()
        if isinstance(each, Tensor) and not each.is_inference():
            readers.append(partial(getattr, each, "_version"))
        elif isinstance(each, np.ndarray) and each.nbytes <= SMALL_ARRAY_BYTES:
            readers.append(each.tobytes)
        elif isinstance(each, Generator):
            readers.append(partial(pack, each))
        elif is_dataclass(type(each)) and hasattr(each, "__dict__"):
            waiting.append(vars(each))
        elif isinstance(each, dict | list | tuple | set | deque):
            if len(each) > room:
                readers.append(each.__len__)
                continue
            room -= len(each)
            containers.append(each)
            waiting += each.values() if isinstance(each, dict) else each
    return Look(containers, readers)
