"""The objects and random generators in a job or a dataset, a library's too, and which of their attributes change."""

import ctypes
import functools
import operator
import random
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from enum import Enum
from types import MethodType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from launcher.core.random_state import Generator, set_state, state_of
from launcher.core.torch_internals import version_of
from launcher.data.held import Held
from launcher.job.seeding import mix

PLAIN = (bool, int, float, str, type(None))
GONE = object()

# Beyond these sizes, it is data and not settings. Modules and datasets are followed however many there are.
_MAX_ITEMS = 64
_MAX_HOLDERS = 256
_MAX_ARRAY_BYTES = 2**14
MODULE_MACHINERY = vars(nn.Module()).keys() - {"training"}


def contents(holder: Any) -> Mapping[Any, Any]:
    """A container's items, or an object's attributes."""
    if isinstance(holder, dict):
        return holder
    if isinstance(holder, functools.partial):
        return {"func": holder.func, "args": holder.args, "keywords": holder.keywords}
    if isinstance(holder, MethodType):
        return {"__self__": holder.__self__}
    return dict(enumerate(holder)) if isinstance(holder, list | tuple) else vars(holder)


def holders_in(root: Any, skip: type | tuple[type, ...] = ()) -> dict[str, Any]:
    """`root` and the containers and objects below it, by their dotted paths, nearest first."""
    found: dict[str, Any] = {}
    seen, room = set(), _MAX_HOLDERS
    waiting = deque([("", root)])
    while waiting:
        path, value = waiting.popleft()
        if id(value) in seen or (path and isinstance(value, skip)) or not _is_holder(value):
            continue
        if not _is_structure(value) and (room := room - 1) < 0:
            continue
        seen.add(id(value))
        found[path] = value
        waiting.extend((path_of(path, name), item) for name, item in members(value))
    return found


def members(holder: Any) -> Iterator[tuple[Any, Any]]:
    """As `contents`, but a module gives its children in place of torch's own bookkeeping."""
    if isinstance(holder, nn.Module):
        yield from ((name, value) for name, value in vars(holder).items() if name not in MODULE_MACHINERY)
        yield from holder.named_children()
    else:
        yield from contents(holder).items()


def path_of(holder: str, name: Any) -> str:
    return f"{holder}.{name}" if holder else str(name)


def _is_structure(value: Any) -> bool:
    first = value[0] if isinstance(value, list | tuple) and value else value
    return isinstance(first, nn.Module | Dataset)


def _is_holder(value: Any) -> bool:
    if isinstance(value, tuple) and all(type(item) in PLAIN for item in value[:_MAX_ITEMS]):
        return False  # it cannot change, and a dataset may have one for each sample
    if isinstance(value, dict | list | tuple):
        return len(value) <= _MAX_ITEMS or _is_structure(value)
    if isinstance(value, MethodType):
        return True
    if isinstance(value, Tensor | np.ndarray | type | Enum) or not hasattr(value, "__dict__"):
        return False
    # Pools, queues, loggers and functions are not the user's state, and other threads may be changing them.
    if type(value).__module__.startswith("torch.distributed.") and not isinstance(value, nn.Module | Dataset):
        return False
    is_standard = type(value).__module__.partition(".")[0] in sys.stdlib_module_names
    return not is_standard or isinstance(value, SimpleNamespace | Namespace | functools.partial)


class Changes:
    """Compares the attributes of some holders with what they were at the last look."""

    def __init__(self, holders: Mapping[str, Any]) -> None:
        self._holders = holders
        self._before = {path: dict(contents(holder)) for path, holder in holders.items()}
        self._list_arrays()

    def take(self) -> dict[tuple[str, Any], Any]:
        """The new values, by holder and name. One that has gone is GONE."""
        changed = {place: array for place, array, stamp in self._arrays if stamp_of(array) != stamp}
        for path, holder in self._holders.items():
            now, before = contents(holder), self._before[path]
            if len(now) == len(before) and all(map(operator.is_, now.values(), before.values())):
                continue
            self._before[path] = dict(now)
            for name in now.keys() | before.keys():
                if not is_same(now.get(name, GONE), before.get(name, GONE)):
                    changed[path, name] = now.get(name, GONE)
        if changed:
            self._list_arrays()
        return changed

    def _list_arrays(self) -> None:
        values = (((path, name), value) for path, before in self._before.items() for name, value in before.items())
        self._arrays = [(place, value, stamp) for place, value in values if (stamp := stamp_of(value)) is not None]


def stamp_of(value: Any) -> object:
    """Differs once a tensor or a small array has been changed in place."""
    if isinstance(value, Tensor):
        is_plain = type(value) is Tensor and value.is_cpu and value.layout is torch.strided and not value.is_nested
        is_small = is_plain and value.is_contiguous() and value.nbytes <= _MAX_ARRAY_BYTES
        return ctypes.string_at(value.data_ptr(), value.nbytes) if is_small else version_of(value)
    return value.tobytes() if type(value) is np.ndarray and value.nbytes <= _MAX_ARRAY_BYTES else None


def is_same(one: Any, other: Any) -> bool:
    return one is other or (isinstance(one, PLAIN) and type(one) is type(other) and one == other)


def generators_in(holders: Mapping[str, Any]) -> dict[str, Generator]:
    global_ones = (torch.default_generator, np.random.random.__self__, random.random.__self__)  # type: ignore[attr-defined]
    return {
        path_of(path, name): value
        for path, holder in holders.items()
        for name, value in members(holder)
        if isinstance(value, Generator) and not isinstance(value, random.SystemRandom) and value not in global_ones
    }


def generators_for_samples(owner: Any, skip: type) -> list[Generator]:
    """With those in its closures and in its code's globals. These come last, since the order decides the seeds."""
    found = list(generators_in(holders_in(owner, skip)).values())
    found += [each for each in Held({"": owner}).generators() if each not in found]
    return [each for each in found if str(getattr(each, "device", "cpu")) == "cpu"]  # a worker cannot use CUDA


def reseed(generators: Iterable[Generator], seed: int) -> None:
    for index, generator in enumerate(generators):
        own = mix(seed, index)
        if isinstance(generator, torch.Generator):
            generator.manual_seed(own)
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(own).state
        else:
            generator.seed(own)


@contextmanager
def borrowed(generators: Collection[Generator]) -> Iterator[None]:
    """Leaves them as they were: the job's other code may draw from them too, and sees no worker's draws."""
    states = [state_of(generator) for generator in generators]
    yield
    for generator, state in zip(generators, states, strict=True):
        set_state(generator, state)
