"""The generators and counters inside a dataset or a sampler, which decide what its next pass gives."""

import functools
import random
import sys
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from launcher.core.random_state import Generator, new_generator, pack, unpack

MAX_ITEMS = 1000  # a longer container holds samples, unless it starts with a dataset

Values = dict[str, Any]  # by path: a generator's packed state, or a counter's number

_LEAVES = (type(None), bool, float, str, bytes, torch.Tensor, np.ndarray, np.generic, type, ModuleType)
_GLOBAL = (torch.default_generator, np.random.random.__self__, random.random.__self__)  # type: ignore[attr-defined]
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
        self._contents: dict[str, Any] = {}
        self._generators: dict[str, tuple[Any, Any]] = {}
        self._counters = dict(self._added)
        self._epochs: dict[str, Any] = {}
        self._numbers, seen = None, set()
        for root, value in self._roots.items():
            waiting = deque([(root, value)])
            while waiting:
                path, holder = waiting.popleft()
                if id(holder) not in seen:
                    seen.add(id(holder))
                    waiting.extend(self._look_into(path, holder, root in self._counting))

    def add_counter(self, path: str, contents: dict[str, Any], name: str) -> None:
        self._counters[path] = self._added[path] = contents, name

    def generators(self) -> list[Generator]:
        found = (contents[name] for contents, name in self._generators.values())
        return [each for each in found if isinstance(each, Generator)]

    def read(self) -> Values:
        """The same object for as long as it has no generators and nothing has changed."""
        numbers = [contents.get(name) for contents, name in self._counters.values()]
        if self._epochs:
            numbers += [int(holder.epoch) for holder in self._epochs.values()]
        if numbers != self._numbers:
            self._numbers = numbers
            paths = (*self._counters, *self._epochs)
            self._values = {path: each for path, each in zip(paths, numbers, strict=True) if type(each) is int}
        if not self._generators:
            return self._values
        found = ((path, contents[name]) for path, (contents, name) in self._generators.items())
        return self._values | {path: pack(each) for path, each in found if isinstance(each, Generator)}

    def restore(self, values: Values) -> None:
        for path, value in values.items():
            if path in self._epochs:
                if self._epochs[path].epoch != value:
                    self._epochs[path].set_epoch(value)
            elif path in self._counters or path in self._generators:
                contents, name = self._counters.get(path) or self._generators[path]
                if path in self._counters:
                    contents[name] = value
                else:
                    unpack(contents[name], value)
            elif not isinstance(value, int):
                self._make(path, value)

    def _make(self, path: str, packed: Any) -> None:
        """A generator that its holder makes at its first use."""
        holder, _, name = path.rpartition(".")
        if isinstance(contents := self._contents.get(holder), dict) and contents.get(name) is None:
            contents[name] = new_generator(packed)
            self._generators[path] = contents, name

    def _look_into(self, path: str, holder: Any, is_counting: bool) -> Iterator[tuple[str, Any]]:
        self._look_into_module(holder.__module__ if isinstance(holder, FunctionType) else type(holder).__module__)
        contents = self._contents[path] = _contents_of(holder)
        has_epoch = hasattr(type(holder), "set_epoch") and isinstance(getattr(holder, "epoch", None), int)
        if has_epoch:
            self._epochs[path + _EPOCH] = holder
        is_counting &= contents is getattr(holder, "__dict__", None) and not isinstance(holder, torch.nn.Module)
        items: list[tuple[Any, Any]] = list(contents.items() if isinstance(contents, dict) else enumerate(contents))
        for name, value in items:
            if type(value) is int:
                if is_counting and not (has_epoch and name == "epoch"):
                    self._counters[f"{path}.{name}"] = contents, name
            elif _is_own_generator(value):
                self._generators[f"{path}.{name}"] = contents, name
            elif not issubclass(type(value), _LEAVES):
                yield f"{path}.{name}", value

    def _look_into_module(self, module: str) -> None:
        """For the globals that a holder's code can see."""
        path = str(module).replace("__mp_main__", "__main__")  # as a spawned worker calls the script
        if module in sys.modules and f"{path}:" not in self._contents and not _is_standard(module):
            names = self._contents[f"{path}:"] = vars(sys.modules[module])
            for name, value in list(names.items()):
                if _is_own_generator(value):
                    self._generators[f"{path}:.{name}"] = names, name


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


def _is_own_generator(value: Any) -> bool:
    is_generator = issubclass(type(value), Generator) and not isinstance(value, random.SystemRandom)
    return is_generator and not any(value is each for each in _GLOBAL)


def _contents_of(holder: Any) -> Any:
    if isinstance(holder, dict | list | tuple):
        is_structure = len(holder) <= MAX_ITEMS or isinstance(next(iter(holder)), torch.utils.data.Dataset)
        return holder if is_structure else ()
    if isinstance(holder, functools.partial):
        return holder.func, holder.args, holder.keywords
    if isinstance(holder, MethodType):
        return (holder.__self__,)
    if isinstance(holder, FunctionType):
        return tuple(map(_value_in, holder.__closure__ or ()))
    # Pools, queues, loggers and our own objects are not the user's state, and other threads may be changing them.
    module = type(holder).__module__
    if (_is_standard(module) or module.startswith("launcher.")) and not isinstance(holder, SimpleNamespace):
        return ()
    contents = getattr(holder, "__dict__", ())
    return contents if isinstance(contents, dict) else ()


def _value_in(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return None


def _is_standard(module: str) -> bool:
    return module.partition(".")[0] in sys.stdlib_module_names
