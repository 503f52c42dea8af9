"""The generators and counters inside a dataset or a sampler, which decide what its next pass gives."""

import sys
from collections.abc import Collection, Mapping
from types import FunctionType
from typing import Any

from torch import nn

from launcher.core.owners import Holders, contents, holders_in, is_of_a_user, is_own_generator, members, path_of, put
from launcher.core.random_state import Generator, new_generator, pack, unpack

Values = dict[str, Any]  # by path: a generator's packed state, or a counter's number

_EPOCH = ".set_epoch"
_ALWAYS = (_EPOCH, ".iteration")


class Held:
    """Of all roots it has the generators and what `set_epoch` was told. Of the `counting` ones, the integers too."""

    def __init__(self, roots: Mapping[str, Any], counting: Collection[str] = ()) -> None:
        self._roots, self._counting = roots, counting
        self._numbers: list[Any] | None = None
        self._values: Values = {}
        self._added: dict[str, tuple[Any, Any]] = {}
        self.search()

    def search(self) -> None:
        self._holders: Holders = {}
        self._generators: dict[str, tuple[Any, Any]] = {}
        self._counters = dict(self._added)
        self._epochs: dict[str, Any] = {}
        self._numbers, seen = None, set[int]()
        for root, value in self._roots.items():
            holders = {} if id(value) in seen else holders_in({root: value}, lambda each: id(each) not in seen)
            seen.update(map(id, holders.values()))
            for path, holder in holders.items():
                self._look_into(path, holder, root in self._counting)
            for each in (value, *(each for holder in holders.values() for _, each in members(holder))):
                self._look_into_module(each.__module__ if type(each) is FunctionType else type(each).__module__)

    def add_counter(self, path: str, names: dict[str, Any], name: str) -> None:
        self._counters[path] = self._added[path] = names, name

    def generators(self) -> list[Generator]:
        found = (names[name] for names, name in self._generators.values())
        return [each for each in found if isinstance(each, Generator)]

    def read(self) -> Values:
        """The same object for as long as it has no generators and nothing has changed."""
        numbers = [names.get(name) for names, name in self._counters.values()]
        if self._epochs:
            numbers += [int(holder.epoch) for holder in self._epochs.values()]
        if numbers != self._numbers:
            self._numbers = numbers
            paths = (*self._counters, *self._epochs)
            self._values = {path: each for path, each in zip(paths, numbers, strict=True) if type(each) is int}
        if not self._generators:
            return self._values
        found = ((path, names[name]) for path, (names, name) in self._generators.items())
        return self._values | {path: pack(each) for path, each in found if isinstance(each, Generator)}

    def restore(self, values: Values) -> None:
        for path, value in values.items():
            if path in self._epochs:
                if self._epochs[path].epoch != value:
                    self._epochs[path].set_epoch(value)
            elif path in self._counters or path in self._generators:
                names, name = self._counters.get(path) or self._generators[path]
                if path in self._counters:
                    names[name] = value
                else:
                    unpack(names[name], value)
            elif not isinstance(value, int):
                self._make(path, value)

    def _make(self, path: str, packed: Any) -> None:
        """A generator that its holder makes at its first use."""
        parent, _, name = path.rpartition(".")
        holder = self._holders.get(parent, ())
        if not isinstance(holder, list | tuple) and contents(holder).get(name) is None:
            put(holder, name, new_generator(packed))
            self._generators[path] = contents(holder), name

    def _look_into(self, path: str, holder: Any, is_counting: bool) -> None:
        self._holders[path], names = holder, contents(holder)
        has_epoch = hasattr(type(holder), "set_epoch") and isinstance(getattr(holder, "epoch", None), int)
        if has_epoch:
            self._epochs[path + _EPOCH] = holder
        is_counting &= names is getattr(holder, "__dict__", None) and not isinstance(holder, nn.Module)
        for name, value in list(names.items()):
            if is_counting and type(value) is int and not (has_epoch and name == "epoch"):
                self._counters[path_of(path, name)] = names, name
            elif is_own_generator(value):
                self._generators[path_of(path, name)] = names, name

    def _look_into_module(self, module: str) -> None:
        """For the globals that a holder's code can see."""
        path = f"{module}:".replace("__mp_main__", "__main__")  # as a spawned worker calls the script
        if path not in self._holders and module in sys.modules and is_of_a_user(module):
            self._look_into(path, vars(sys.modules[module]), is_counting=False)


def moved(values: Values, first: Values, *others: Values) -> Values:
    """Without the integers that have been the same all along: those are settings, which a resume may change."""
    return {
        path: value
        for path, value in values.items()
        if not isinstance(value, int)
        or path.endswith(_ALWAYS)
        or any(each.get(path) != first.get(path) for each in (values, *others))
    }


def counters(values: Values) -> Values:
    return {path: value for path, value in values.items() if isinstance(value, int)}


def epochs(values: Values) -> Values:
    """Which are the same on any rank."""
    return {path: value for path, value in values.items() if path.endswith(_ALWAYS)}
