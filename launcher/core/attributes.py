"""What a script keeps in variables and attributes, where no state dict looks."""

import copy
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from enum import Enum
from itertools import chain
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset

from launcher.core.cuda import gpus_of
from launcher.core.modes import modes_of, set_modes
from launcher.core.nested import INSIDE, TYPE, from_plain, tensors_in, walk, with_its_gpu
from launcher.core.owners import (
    Namespace,
    Owner,
    get,
    has_state,
    identity,
    is_named,
    is_the_scripts_own,
    put,
    walk_owners,
)
from launcher.core.plain_values import SCALARS, Weights, assign, description_of, digest_of, kind_of, plain_form
from launcher.core.random_state import Generator
from launcher.core.torch_internals import hooks_of
from launcher.core.world import World
from launcher.errors import UserError

Place = tuple[str, str]  # the owner's path, and the attribute's name
Values = dict[str, dict[str, Any]]  # by path and name: the kind, and the plain form

_HOOKS: Place = ("", "hooks")
_SAVED_ELSEWHERE = "a saved object"
_DROPPED = object()  # in place of a first value, which must not outlive its variable


class Mark(NamedTuple):
    """Tells whether an attribute has changed."""

    owner: Any
    value: Any
    digest: str | None  # None where only the object's identity counts
    has_state: bool = False  # that nothing else saves
    description: str = "NoneType"

    def differs_from(self, earlier: "Mark | None") -> bool:
        return earlier is None or (self.digest != earlier.digest if self.digest else self.value is not earlier.value)


Marks = dict[Place, Mark]


class Attributes:
    """Saves each attribute that has changed since this was made and holds plain values, tensors or a random generator.

    It takes the state dict of what has one. Data may be too large to compare, so there a list or an array counts only
    once it has been replaced. A flag that was set along with something that cannot be saved stands for that set-up:
    it comes back only if that is there.
    """

    def __init__(
        self,
        world: World,
        owners: Callable[[], Mapping[str, Any]],
        data: Callable[[], Mapping[str, Any]],
        saved_elsewhere: Callable[[], Iterable[Any]],
        left_out: Collection[str] = (),
        passed_over: tuple[type, ...] = (),
    ) -> None:
        """It does not look inside objects of the classes that are `passed_over`."""
        self._world, self._owners, self._data, self._saved_elsewhere = world, owners, data, saved_elsewhere
        self.left_out, self._passed_over = left_out, passed_over
        self.changed: set[Place] = set()  # one stays here even if it gets its first value back
        self.replaced: dict[Place, str] = {}  # with what cannot be saved, by its description
        self.walked: list[Owner] = []  # by the latest scan, if that was not thorough
        self.iterators: list[tuple[Place, Any]] = []  # with their owners
        self._first: Marks = {}
        self._first_states: dict[Place, str | None] = {}  # a frozen teacher need not be in each checkpoint
        self._known: dict[str, Any] = {}  # the data
        self._with_objects: dict[int, Any] = {}  # containers that had some at the start, which are saved one by one
        self._flags: dict[Place, Any] = {}
        self._set_ups: dict[Place, list[tuple[Place, str]]] = {}  # by their flags
        self._made_again: set[tuple[Place, str]] = set()  # by set-ups that a resume has let run once more
        self._held_back: set[Place] = set()  # their flags
        self._hooks, self._has_begun = "", False
        self.marks()
        self._has_begun = True

    def marks(self, is_thorough: bool = True) -> Marks:
        """Looks for changes. Unless it `is_thorough`, it misses those in place, and reads no tensor."""
        marks: Marks = {}
        walked, firsts = [], {id(each.value): each for each in self._first.values()}
        for owner in self._walk(digest := self._digests({} if is_thorough else firsts, is_thorough)):
            walked.append(owner)
            if is_new_data := owner.is_data and self._known.get(owner.path) is not owner.thing:
                self._known[owner.path] = owner.thing
                self.changed = {place for place in self.changed if place[0] != owner.path}
            for name, value in owner.attributes.items():
                place = owner.path, name
                marks[place] = mark = self._mark(owner, value, digest)
                if is_new_data or not self._has_begun or (place not in self._first and self._is_alias(mark, firsts)):
                    self._take_first(place, mark, owner.is_data)
                else:
                    self._compare(place, mark, owner.is_data, is_thorough)
        self._note_set_ups(marks, walked)
        self.iterators = [(place, each.owner) for place, each in marks.items() if hasattr(type(each.value), "__next__")]
        self.walked = [] if is_thorough else walked
        return marks

    def state_dict(self, marks: Marks, is_lasting: bool = False) -> dict[str, Any]:
        """In the plain form. A lasting one is a copy, without the objects that have a `state_dict`."""
        for place, mark in () if is_lasting else marks.items():
            if mark.has_state and place not in self.changed and self._has_moved(place, mark):
                self.changed.add(place)
        return {"values": self.values(marks, self.changed, is_lasting), **self.unsaved()}

    def unsaved(self) -> dict[str, Any]:
        found: dict[str, dict[Place, Any]] = {"replaced": self.replaced, "set_ups": self._set_ups}
        return {name: sorted(each.items()) for name, each in found.items() if each}

    def values(self, marks: Marks, places: Collection[Place], is_lasting: bool) -> Values:
        found: Values = {}
        for place in sorted(marks.keys() & places):
            mark = marks[place]
            if not (is_lasting and mark.has_state) and (saved := self.saved_form(place, mark.value, is_lasting)):
                found.setdefault(place[0], {})[place[1]] = saved
        return found

    def saved_form(self, place: Place, value: Any, is_lasting: bool) -> dict[str, Any] | None:
        def convert(tensor: Tensor) -> Any:
            if not has_state(value) and (index := self._weights.index_of(tensor)) is not None:
                return {TYPE: "weights", "values": index}
            values: Any = tensor.detach().to("cpu", copy=True) if is_lasting else tensor.detach()
            if tensor.is_cuda:
                values = with_its_gpu(tensor, self._world.device) | {"values": values}
            return {TYPE: "leaf", "values": values} if tensor.is_leaf and tensor.requires_grad else values

        if self._is_elsewhere(value) or not (plain := plain_form(value, convert, with_records=True)):
            return None
        is_in_place = place in self._first and self._first[place].value is value and not isinstance(value, SCALARS)
        saved = {"kind": kind_of(value) or ("in place" if is_in_place else "assigned"), "value": plain[0]}
        if saved["kind"] == "state":
            saved["class"] = description_of(value)
        if saved["kind"] == "state" and isinstance(value, nn.Module):
            saved["modes"] = modes_of(value)
        return saved

    def load(
        self,
        values: Mapping[str, Mapping[str, Any]],
        replaced: Iterable[tuple[Place, str]] = (),
        set_ups: Collection[tuple[Place, list[tuple[Place, str]]]] = (),
        is_strict: bool = True,
    ) -> None:
        marks = self.marks(is_thorough=False)
        owners, self.walked = {each.path: each.thing for each in self.walked}, []
        here = {place: mark.description for place, mark in marks.items()} | {_HOOKS: self._hooks}
        lacking = {flag for flag, made in set_ups if any(here.get(place) != what for place, what in made)}
        for path in sorted(values.keys() & owners.keys()):
            for name, saved in values[path].items():
                if (path, name) not in lacking and not is_named(path, name, self.left_out):
                    self._load_one(owners[path], (path, name), saved, is_strict)
        self.marks(is_thorough=False)
        self.walked = []
        self._set_ups |= (earlier := dict(set_ups))
        self._made_again = {*replaced, *chain(*earlier.values())}
        self._held_back = lacking

    def saves(self, place: Place, mark: Mark | None) -> bool:
        """Whether a resume needs no more of an object that has taken another's place than a checkpoint has."""
        return bool(mark and (self._is_elsewhere(mark.value) or (mark.has_state and place not in self.replaced)))

    def has_changed_in_place(self, place: Place) -> bool:
        """It changes nothing, and leaves the GPUs alone, which may be stuck."""
        first = self._first.get(place)
        if not first or first.value is _DROPPED or gpus_of(tensors_in(plain_form(first.value)).values()):
            return False
        return digest_of(first.value) != self._first_states.get(place, first.digest)

    def _walk(self, digest: Callable[[Any], str | None]) -> Iterator[Owner]:
        owners, data = self._owners(), self._data()
        others = [each for each in (*self._saved_elsewhere(), *owners.values(), *data.values()) if each is not None]
        self._elsewhere = set(map(identity, others))
        self._modules = [each for each in others if isinstance(each, nn.Module)]
        self._weights = Weights(self._modules)

        def is_saved_whole(value: Any) -> bool:
            if self._is_elsewhere(value):
                return not isinstance(value, nn.Module)
            if isinstance(value, nn.Module) and next(value.parameters(), None) is None:
                return False  # such as a metric, whose sums are in no state dict
            return has_state(value) or digest(value) is not None

        return walk_owners(owners, data, self.left_out, is_saved_whole, self._passed_over)

    def _was_empty(self, place: Place) -> bool:
        return place not in self._first or self._first[place].value is None

    def _is_elsewhere(self, value: Any) -> bool:
        return not isinstance(value, SCALARS) and identity(value) in self._elsewhere

    def _digests(self, firsts: Mapping[int, Mark], is_thorough: bool) -> Callable[[Any], str | None]:
        """For one scan, in which a value may be met several times."""
        known: dict[int, tuple[Any, str | None]] = {
            key: (mark.value, mark.digest) for key, mark in firsts.items() if mark.digest
        }

        with_objects, self._with_objects = self._with_objects, {}

        def read(value: Any, is_read: bool, with_records: bool) -> str | None:
            if is_read:
                return digest_of(value, with_records)
            return "another" if plain_form(value, with_records=with_records) else None

        def digest(value: Any) -> str | None:
            if id(value) not in known:
                is_read = is_thorough or isinstance(value, SCALARS)
                known[id(value)] = value, read(value, is_read, False)
                if not known[id(value)][1] and isinstance(value, dict | list | tuple | deque):
                    if not self._has_begun or id(value) in with_objects:
                        self._with_objects[id(value)] = value
                    else:
                        known[id(value)] = value, read(value, is_read, True)
            return known[id(value)][1]

        return digest

    def _mark(self, owner: Owner, value: Any, digest: Callable[[Any], str | None]) -> Mark:
        if self._is_elsewhere(value):
            return Mark(owner.thing, value, None, description=f"{_SAVED_ELSEWHERE}, {description_of(value)}")
        is_compared = not has_state(value) and (not owner.is_data or isinstance(value, (*SCALARS, Generator)))
        return Mark(owner.thing, value, digest(value) if is_compared else None, has_state(value), description_of(value))

    def _is_alias(self, mark: Mark, firsts: Mapping[int, Mark]) -> bool:
        """Such as the data, handed to a function that each epoch calls anew."""
        is_argument = isinstance(mark.owner, Namespace) and mark.owner.is_made_anew
        first = firsts.get(id(mark.value))
        return bool(is_argument and first and first.digest == mark.digest and not mark.has_state)

    def _take_first(self, place: Place, mark: Mark, is_data: bool) -> None:
        is_needed = mark.digest or mark.has_state or (is_data and not isinstance(mark.value, Iterator | DataLoader))
        self._first[place] = mark._replace(owner=None, value=mark.value if is_needed else _DROPPED)
        if mark.has_state:
            self._first_states[place] = digest_of(mark.value)

    def _compare(self, place: Place, mark: Mark, is_data: bool, is_thorough: bool) -> None:
        first = self._first.get(place)
        if not mark.differs_from(first):
            return
        if first and first.value is not mark.value and first.value is not None and not is_data:
            self._first[place] = first._replace(value=_DROPPED)
        if mark.has_state and first and first.description.startswith(_SAVED_ELSEWHERE):
            self._elsewhere.add(identity(mark.value))  # its state must not go into the one that it has replaced
        elif (
            mark.has_state
            and first
            and first.has_state
            and first.description != mark.description
            and not mark.value.state_dict()
        ):
            self.changed.discard(place)  # such as another loss: it counts as `replaced`
        elif mark.has_state:
            if self._like(mark.description) or not self._was_empty(place):
                self.changed.add(place)
            elif not is_thorough and place not in self._first_states:  # it is new, and may stay as it was made
                self._first_states[place] = digest_of(mark.value)
        # What a dataset makes on first use is a cache, and a stream goes on by itself.
        elif mark.digest or (is_data and not self._was_empty(place) and not isinstance(mark.owner, IterableDataset)):
            self.changed.add(place)

    def _has_moved(self, place: Place, mark: Mark) -> bool:
        return not self._is_elsewhere(mark.value) and digest_of(mark.value) != self._first_states.get(place)

    def _note_set_ups(self, marks: Marks, walked: list[Owner]) -> None:
        before, hooks = self.replaced, self._hooks
        self._hooks = str(sum(len(hooks_of(each.thing)) for each in walked if isinstance(each.thing, nn.Module)))
        self.replaced = {
            place: mark.description
            for place, mark in marks.items()
            if not mark.digest
            and (place not in self.changed or not self.saved_form(place, mark.value, False))
            and (place not in self._first or self._first[place].description != mark.description)
        }
        made = [each for each in self.replaced.items() if before.get(each[0]) != each[1]]
        # A library's own objects come and go without the script's doing.
        by_script = [each for each in made if _is_of_the_script(marks[each[0]].owner)]
        by_script += [(_HOOKS, self._hooks)] * (hooks != self._hooks)
        flags = {place: mark.value for place, mark in marks.items() if isinstance(mark.value, bool | str | Enum)}
        for place, value in flags.items():
            if not self._has_begun or self._flags.get(place) == value:
                continue
            if place in self._held_back:
                self._held_back.remove(place)
            elif set_up := {*by_script, *(each for each in made if each[0][0] == place[0])} - self._made_again:
                self._set_ups[place] = sorted(set_up)
            else:
                self._set_ups.pop(place, None)
        self._flags = flags

    def _like(self, description: str) -> nn.Module | None:
        """A saved model of that class, from which `best = deepcopy(model)` can be made again."""
        is_own = (each for each in self._modules if description_of(each) == description)
        return next((each for each in is_own if each.state_dict()), None)

    def _load_one(self, owner: Any, place: Place, saved: Mapping[str, Any], is_strict: bool) -> None:
        def unmapped(value: Any, key: object) -> Any:
            if type(value) is dict and value.get(TYPE) == "weights":
                return self._weights.at(value["values"])
            return value.clone() if isinstance(value, Tensor) else INSIDE

        name, kind = place[1], saved["kind"]
        if kind == "state" and get(owner, name) is None and (model := self._like(saved["class"])):
            put(owner, name, copy.deepcopy(model))
        now = get(owner, name)
        if kind not in ("state", "enum") or (kind_of(now) == kind and not self._is_elsewhere(now)):
            assign(owner, name, kind, from_plain(walk(saved["value"], unmapped), self._world.device))
            if "modes" in saved:
                set_modes(now, saved["modes"])
            self.changed.add(place)
        elif is_strict:
            raise UserError(
                f"{name_of(place)} was made during the training, and a resume cannot make it again to give it its "
                "state. Make it before the training or at the start of an epoch."
            )


def name_of(place: Place) -> str:
    return ".".join(place).removeprefix("__main__.")


def _is_of_the_script(owner: Any) -> bool:
    return isinstance(owner, Namespace | nn.Module | dict | list) or is_the_scripts_own(owner)
