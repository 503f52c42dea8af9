"""Puts the iterators and generators in a loop's variables back in their places. Loaders are not among them.

None can be saved. So each is wound on until it stands where it stood, and a generator gets its variables back.
"""

import copy
import dis
import gc
import io
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from types import CodeType, GeneratorType
from typing import Any

from torch import Tensor, nn
from torch.utils.data import DataLoader

from launcher.core.attributes import Place, name_of
from launcher.core.owners import get, has_state, is_launchers, is_library_file, is_the_scripts_own
from launcher.core.plain_values import SCALARS, digest_of
from launcher.core.rank import Rank
from launcher.core.variables import Variables
from launcher.errors import UserError

# A list. For a sequence it has the number of items left, and a sign of what they are. For a generator it has the
# number of its `yield`, and the positions of its own iterators. For others, their counts and those positions.
Position = Any

ENDED, UNKNOWN = [0, "ended"], [-1, "unknown"]
MAX_ITEMS_PER_STEP = 1024  # past this, an endless one is taken never to come to its place

_INSIDE = "/"  # in the path of a generator's variables
_OF_LOADERS = ("launcher.", "torch.utils.data", "torchdata.")
_RANGE = type(iter(range(0)))


class _GoesOnByItself(Exception):
    """There is a loader in it, an object with a state dict, or the loop itself."""


class Iterators:
    """`holders` gives the variables that have one. `others` are those that have no variable, by name."""

    def __init__(
        self,
        rank: Rank,
        holders: Callable[[], Iterable[tuple[Place, Any]]],
        others: Mapping[str, Iterator[Any]],
        saved_objects: Iterable[Any],
    ) -> None:
        self._rank, self._holders, self._others = rank, holders, others
        self._saved_objects = {*map(id, saved_objects)}
        self.owners: dict[str, _GeneratorVariables] = {}  # the generators' variables
        self.state: dict[str, tuple[str | None, Position]] = {}  # it is replaced, and never changed
        self._generators: dict[str, Any] = {}
        self._contents: dict[Any, str | None] = {}  # by iterator, for as long as that is in use
        self._earlier_contents: dict[Any, str | None] = {}
        self._starts: dict[str, str | None] = {}
        self._placed_by_script: set[str] = set()
        self.update()
        for name, (_, position) in self.state.items():
            own = (vars(each) for path, each in self.owners.items() if path.startswith(f"{name}{_INSIDE}"))
            numbers = [sorted(each for each in names.items() if isinstance(each[1], SCALARS)) for names in own]
            self._starts[name] = digest_of([position, numbers])

    def update(self) -> bool:
        """Returns whether there are other generators than before."""
        if not ((found := self.found()) or self.state):
            return False
        generators: dict[str, Any] = {}
        self.state, self._earlier_contents, self._contents = {}, self._contents, {}
        for name, iterator in found.items():
            with suppress(_GoesOnByItself):
                self.state[name] = self._starts.get(name), self._position_of(iterator)
                own = () if name in self._placed_by_script else _own_generators(iterator)
                generators |= {f"{name}{_INSIDE}{index}": each for index, each in enumerate(own)}
        earlier, self._generators = self._generators, generators
        self.owners = {
            path: self.owners[path] if earlier.get(path) is each else _GeneratorVariables(each)
            for path, each in generators.items()
        }
        for each in self.owners.values():
            _GeneratorVariables.add_live(each)
        return generators != earlier

    def restore(self, saved: Mapping[str, Any], restore_variables: Callable[[], None]) -> None:
        """It calls `restore_variables` in between, since a generator may be going through one that it has shuffled."""
        found, moved = self.found(), {}
        for name, (start, position) in saved.items():
            if start and self._starts.get(name, start) != start:  # as with `batches(first=session.step)`
                self._placed_by_script.add(name)
            elif name in found:
                moved[name] = position
            elif position[0]:
                raise self._refusal(name)
        for act in (self._run_to_its_yield, self._wind) if moved else ():
            for name, position in moved.items():
                with suppress(_GoesOnByItself):
                    if not act(found[name], position):
                        raise self._refusal(name)
            self.update()
            restore_variables()
            self._contents, self._earlier_contents = {}, {}
        self.update()

    def _refusal(self, name: str) -> UserError:
        rank = self._rank
        if not rank.has_same_ranks:
            ranks = len(rank.saved["rank_differences"])
            return UserError(
                f"{name} is an iterator, whose rest other ranks cannot share out. Resume on {ranks} ranks."
            )
        return UserError(
            f"{name} is an iterator that cannot be brought back to where it was after step {rank.step}. Make it above "
            "the loop and keep any shuffled order in a variable, or use a DataLoader. If it finds its place by "
            f"itself, resume with checkpoint.leave_out=[{name.rpartition('.')[2]}]."
        )

    def found(self) -> dict[str, Any]:
        if not ((holders := self._holders()) or self._others):
            return {}
        held = {name_of(place): get(owner, place[1]) for place, owner in holders if _counts(place, owner)}
        return {name: each for name, each in (held | {**self._others}).items() if _is_iterator(each)}

    def _run_to_its_yield(self, iterator: Any, position: Position) -> bool:
        """Only the script's generators. The rest of their way is skipped, since their variables come back anyway."""
        if not is_scripts_generator(iterator) or position == ENDED:
            return True
        return self._advance(iterator, lambda now: self._can_reach(iterator, position))

    def _can_reach(self, iterator: Any, position: Position) -> bool:
        """Whether winding on is all that is left to do."""
        if not isinstance(iterator, GeneratorType) or position == ENDED:
            return not is_sized(iterator) or operator.length_hint(iterator) >= position[0]
        now = self._position_of(iterator)
        is_at_its_yield = now != ENDED and (now[0], len(now)) == (position[0], len(position))
        return is_at_its_yield and all(map(self._can_reach, inner_iterators(iterator), position[1:]))

    def _wind(self, iterator: Any, position: Position) -> bool:
        if is_scripts_generator(iterator) and position != ENDED:
            return all(map(self._wind, inner_iterators(iterator), position[1:]))
        is_a_share = len(position) > 1 and not self._rank.has_same_ranks and self._position_of(iterator) != position
        count = abs(int(position[0])) if isinstance(iterator, itertools.count) else 0
        return not is_a_share and self._advance(iterator, lambda now: now == position and _is_known(now), count)

    def _advance(self, iterator: Any, is_there: Callable[[Position], bool], more: int = 0) -> bool:
        for _ in range(MAX_ITEMS_PER_STEP * (self._rank.step + 1) + operator.length_hint(iterator) + more):
            if is_there(now := self._position_of(iterator)) or not (_is_known(now) or is_scripts_generator(iterator)):
                break
            self._rank.progress.tick()
            if next(iterator, self) is self:
                break
        return is_there(self._position_of(iterator))

    def _position_of(self, iterator: Any) -> Position:
        if goes_on_by_itself(iterator):
            raise _GoesOnByItself
        if isinstance(iterator, GeneratorType):
            return self._position_of_generator(iterator)
        if type(iterator).__module__ not in ("builtins", "itertools"):
            return UNKNOWN
        if is_sized(iterator):
            left = operator.length_hint(iterator)
            return [left, next(copy.copy(iterator), 0) if type(iterator) is _RANGE else self._content_of(iterator)]
        inner = [self._position_of(each) for each in inner_iterators(iterator)]
        try:
            _, *parts = iterator.__reduce__()
        except TypeError:
            return UNKNOWN
        items = [each for part in parts for each in (part if type(part) is tuple else [part])]
        if type(iterator).__name__ == "cycle" and not inner:  # past its first round, it makes up an iterator to show
            return [operator.length_hint(items[0]) + 1, "again"]
        return [*(each for each in items if type(each) in (int, float)), *inner]

    def _position_of_generator(self, generator: Any) -> Position:
        if (frame := generator.gi_frame) is None:
            return ENDED
        held = gc.get_referents(generator)
        if is_the_loop(generator) or any(isinstance(each, DataLoader) or self._is_saved_stream(each) for each in held):
            raise _GoesOnByItself
        return [_yields_up_to(frame.f_code, frame.f_lasti), *map(self._position_of, inner_iterators(generator))]

    def _is_saved_stream(self, thing: Any) -> bool:
        is_a_stream = hasattr(type(thing), "__iter__") and not isinstance(thing, nn.Module | dict | Tensor)
        return is_a_stream and (id(thing) in self._saved_objects or (has_state(thing) and is_the_scripts_own(thing)))

    def _content_of(self, iterator: Any) -> str | None:
        """A digest of all its items, taken once. Wound on, it must not be over another shuffle."""
        for known in (self._contents, self._earlier_contents):
            if iterator in known:
                return self._contents.setdefault(iterator, known[iterator])
        items = [each for each in gc.get_referents(iterator) if not isinstance(each, dict)]
        return self._contents.setdefault(iterator, digest_of(items))


class _GeneratorVariables(Variables):
    __slots__ = ("_generator",)

    def __init__(self, generator: Any) -> None:
        self._generator = generator
        super().__init__(generator.gi_frame, with_existing=False)

    def add_live(self) -> None:
        """And its lists, which a `for` may still be going through."""
        self._names.update(name for name, each in self._frame.f_locals.items() if type(each) is list)
        super().add_live()

    def put(self, name: str, value: Any) -> None:
        """In place for a list, which one of the generator's iterators may be going through."""
        if type(now := vars(self).get(name)) is type(value) is list and _goes_through(self._generator, now):
            now[:], value = value, now
        super().put(name, value)


def _counts(place: Place, owner: Any) -> bool:
    """Not one that the loop never reads again. One that shows no place counts only as the loop's own variable."""
    if _INSIDE in place[0]:
        return False
    if isinstance(owner, Variables):
        return Variables.is_live(owner, place[1])
    return type(get(owner, place[1])).__module__ in ("builtins", "itertools")


def _is_iterator(thing: Any) -> bool:
    """Of files, only text that is being read counts. The others are logs, or are read at any offset."""
    if isinstance(thing, io.IOBase):
        return isinstance(thing, io.TextIOBase) and not (thing.closed or thing.writable())
    return hasattr(type(thing), "__next__")


def goes_on_by_itself(iterator: Any) -> bool:
    """One of the script's own classes does, since its attributes are saved."""
    is_a_loaders = str(type(iterator).__module__).startswith(_OF_LOADERS)
    return is_a_loaders or has_state(iterator) or is_the_scripts_own(iterator)


def is_the_loop(iterator: Any) -> bool:
    frame = iterator.gi_frame if isinstance(iterator, GeneratorType) else None
    return bool(frame and (iterator.gi_running or is_launchers(frame)))


def _is_known(position: Position) -> bool:
    return position != UNKNOWN and all(_is_known(each) for each in position if type(each) is list)


def is_sized(iterator: Any) -> bool:
    return type(iterator).__module__ in ("builtins", "itertools") and operator.length_hint(iterator, -1) >= 0


def is_scripts_generator(thing: Any) -> bool:
    return isinstance(thing, GeneratorType) and bool(thing.gi_frame) and not is_library_file(thing.gi_code.co_filename)


def inner_iterators(iterator: Any) -> list[Any]:
    """Those that it takes its items from. `zip` and `map` keep them in a tuple."""
    held = gc.get_referents(iterator)
    if type(iterator) in (zip, map):
        held = list(held[0])
    return [each for each in held if _is_iterator(each)]


def _goes_through(iterator: Any, items: list[Any]) -> bool:
    if is_sized(iterator):
        return any(each is items for each in gc.get_referents(iterator))
    return any(_goes_through(each, items) for each in inner_iterators(iterator))


def _own_generators(iterator: Any) -> Iterator[Any]:
    if is_scripts_generator(iterator):
        yield iterator
    for each in inner_iterators(iterator):
        yield from _own_generators(each)


@cache
def _yields_up_to(code: CodeType, offset: int) -> int:
    """Unlike the offset itself, it outlasts most edits."""
    return sum(each.opname == "YIELD_VALUE" and each.offset <= offset for each in dis.get_instructions(code))
