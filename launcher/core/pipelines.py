"""Generators and iterators that stand between a loop and a source which goes on by itself, such as a DataLoader.

A resume starts them anew. That is right if they only pass batches on: if they stand alike after each step.
Only a plain DataLoader lets them change between passes, since it leads them through its finished ones again.
"""

import copy
import itertools
import operator
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from types import GeneratorType
from typing import Any, cast

from launcher.core.iterators import goes_on_by_itself, inner_iterators, is_scripts_generator, is_sized, is_the_loop
from launcher.core.liveness import live_variables
from launcher.core.objects import is_loader
from launcher.core.owners import is_holder, is_named, is_own_generator
from launcher.core.plain_values import SCALARS, digest_of
from launcher.core.rank import Rank
from launcher.core.registry import is_stateful
from launcher.core.watch import look_inside
from launcher.errors import UserError

KEEPS_STATE, NOT_SAVED = "keeps state", "not saved"
_FAULTS = {
    KEEPS_STATE: "keeps something of its own between two batches of its loader, and a resume starts it anew. Let it "
    "only pass batches on, or give it to session.batches",
    NOT_SAVED: "reads a StatefulDataLoader that the Session was not given. Give it to the Session of a new run",
}

_CLOCKS = {clock: clock() for clock in (time.time, time.perf_counter)}
_STATELESS = (map, zip, filter, itertools.chain, itertools.starmap, itertools.islice, itertools.filterfalse)


class Pipelines:
    """`found` gives the loop's iterators by name, and `saved` its saved objects."""

    def __init__(self, rank: Rank, found: Callable[[], Mapping[str, Any]], saved: Callable[[], list[Any]]) -> None:
        self._rank, self._found, self._saved, self._from_the_start = rank, found, saved, set(found())
        self._passes: dict[str, _Pass] = {}
        self._resumed: set[str] = set()
        self.state: dict[str, str | None] = {}  # a fault, or a digest. It is replaced, and never changed

    def restore(self, saved: Mapping[str, str | None]) -> None:
        self._resumed = {name for name in saved if not is_named("", name, self._rank.config.checkpoint.leave_out)}
        for name in sorted(self._resumed):
            if (each := saved[name]) in _FAULTS:
                raise _refusal(name, each)
        self.state = {name: saved[name] for name in self._resumed if self._rank.has_same_ranks}

    def after_step(self, data: Any) -> None:
        """`data` is what `session.batches` was given. What an epoch has made for that, a resume reads again."""
        found = self._found()
        if not self.state.keys() <= found.keys():
            self.state = {name: each for name, each in self.state.items() if name in found}
        fed = {*map(id, _parts(data))} if found and isinstance(data, Iterator) else ()
        for name, iterator in found.items():
            is_read_again = name not in self._from_the_start and id(iterator) in fed
            if not is_read_again and self.state.get(name) not in _FAULTS:
                self._follow(name, _parts(iterator))

    def _follow(self, name: str, parts: list[Any]) -> None:
        own, passes = [*itertools.filterfalse(_is_source, parts)], [*filter(_is_a_pass, parts)]
        if len(own) == len(parts) or any(map(is_the_loop, parts)):
            return
        last = self._passes.get(name)
        is_stateful_loaders = not last and any(type(each).__module__.startswith("torchdata.") for each in parts)
        if is_stateful_loaders and not any(map(is_loader, self._saved())):
            self.state = self.state | {name: NOT_SAVED}
            return
        if last and last.is_of(parts[0], passes):
            if not last.stands_alike(own):
                if name in self._resumed and self._rank.step == 3:  # after a run's first step, nothing had shown
                    raise _refusal(name)
                self.state = self.state | {name: KEEPS_STATE}
            return
        now = self._passes[name] = _Pass(parts[0], passes, own, self._saved)
        has_changed = not last and self.state.get(name, now.digest) != now.digest
        if has_changed and passes and all(each.is_resumed for each in passes):  # its top drew other shards, say
            raise _refusal(name)
        self.state = self.state | {name: KEEPS_STATE if has_changed and not passes else now.digest}


def _refusal(name: str, fault: str = KEEPS_STATE) -> UserError:
    return UserError(
        f"{name} {_FAULTS[fault]}. If that state does not matter, resume with "
        f"checkpoint.leave_out=[{name.rpartition('.')[2]}]."
    )


class _Pass:
    """How a pipeline stood after the first step in these passes. Its arguments are their owners' to save."""

    def __init__(self, pipeline: Any, passes: list[Any], own: list[Any], saved: Callable[[], list[Any]]) -> None:
        self._passes, self._places = [*map(weakref.ref, passes)], [*map(_place_of, own)]
        self._pipeline, variables = id(pipeline), _variables(own)
        self._values = {key: value for key, (value, _) in variables.items()}
        self._looks = [
            look_inside(value)
            for value, is_given in variables.values()
            if not is_given or (is_own_generator(value) and id(value) not in map(id, saved()))
        ]
        made = (value for value, is_given in variables.values() if not is_given)
        scalars = [each for each in made if isinstance(each, SCALARS) and not _is_a_time(each)]
        self.digest = digest_of([scalars, [*map(_next_number_or_items, own)]])

    def is_of(self, pipeline: Any, passes: list[Any]) -> bool:
        return self._pipeline == id(pipeline) and [id(each()) for each in self._passes] == [*map(id, passes)]

    def stands_alike(self, own: list[Any]) -> bool:
        now = _variables(own)
        return (
            [*map(_place_of, own)] == self._places
            and all(_is_same(first, now[key][0]) for key, first in self._values.items() if key in now)
            and all(look.holds() for look in self._looks)
        )


def _is_source(iterator: Any) -> bool:
    """The `__iter__` of a stream with a state dict is one too."""
    if isinstance(iterator, GeneratorType) and iterator.gi_code.co_name == "__iter__" and iterator.gi_frame:
        return is_stateful(type(next(iter(iterator.gi_frame.f_locals.values()), None)))
    return goes_on_by_itself(iterator)


def _is_a_pass(iterator: Any) -> bool:
    """Over a plain DataLoader: see data/place.py."""
    return hasattr(type(iterator), "is_resumed")


def _parts(pipeline: Any) -> list[Any]:
    """Each once, the outermost first. A generator may keep its iterators in a list or a dict."""
    parts = [pipeline]
    for part in itertools.filterfalse(_is_source, parts):
        held = part.gi_frame.f_locals.values() if is_scripts_generator(part) else ()
        holders = [part, *(each for each in held if type(each) in (list, tuple, dict) and is_holder(each))]
        for inner in itertools.chain.from_iterable(map(inner_iterators, holders)):
            if not any(inner is each for each in parts):
                parts.append(inner)
    return parts


def _place_of(part: Any) -> object:
    """For one that shows none, something that equals nothing."""
    if isinstance(part, GeneratorType):
        return part.gi_frame and part.gi_frame.f_lasti
    if is_sized(part):
        return operator.length_hint(part)
    if type(part) is enumerate:
        inner, count = cast(Any, part.__reduce__())[1]
        return None if _is_a_pass(inner) else count  # the loader winds that on
    if type(part) is itertools.cycle and any(map(_is_a_pass, inner_iterators(part))):
        return None  # the loader refuses that, and says what to write instead
    if type(part) in (itertools.count, itertools.repeat):
        return repr(part) if type(part) is itertools.count else None
    return None if type(part) in _STATELESS else object()


def _next_number_or_items(part: Any) -> object:
    if type(part) is itertools.count:
        return repr(part)
    if type(part) is type(iter(range(0))):
        return next(copy.copy(part), None)
    return digest_of(part.__reduce__()[1]) if is_sized(part) else None


def _variables(parts: list[Any]) -> dict[tuple[int, str], tuple[Any, bool]]:
    """Those that the script's generators will read again, and whether each is an argument."""
    found = {}
    for index, frame in enumerate(each.gi_frame for each in parts if is_scripts_generator(each)):
        code, values = frame.f_code, frame.f_locals
        given = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        for name in sorted(live_variables(code, frame.f_lasti) & {*code.co_varnames, *code.co_cellvars} & {*values}):
            if not isinstance(values[name], Iterator):  # held here, its pass would never end
                found[index, name] = values[name], name in given
    return found


def _is_a_time(value: Any) -> bool:
    """Of this process, as when a generator prints how long an epoch took."""
    return type(value) is float and any(start - 3600 < value <= clock() for clock, start in _CLOCKS.items())


def _is_same(first: Any, now: Any) -> bool:
    return first is now or (isinstance(first, SCALARS) and type(first) is type(now) and first == now)
