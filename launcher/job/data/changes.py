"""Tells which attributes of some objects have been set, or changed in place."""

import ctypes
import gc
import pickle
import zlib
from collections import deque
from collections.abc import Callable, Collection
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from launcher.core.owners import Holders, contents, holders_in, members, path_of
from launcher.core.plain_values import SCALARS, digest_of
from launcher.core.random_state import Generator
from launcher.core.torch_internals import version_of
from launcher.core.watch import SMALL_ARRAY_BYTES, Look
from launcher.job.job import Job

Place = tuple[str, Any]  # a holder's path, and a name in it

GONE = object()
CONTAINERS = (dict, list, tuple, set, deque)

_MAX_ITEMS, _MAX_HOLDERS = 64, 256  # that a quick look goes through
_APART = (nn.Module, Dataset, Generator, type, ModuleType, FunctionType, MethodType)  # no part of what refers to them


def is_long(value: Any) -> bool:
    return isinstance(value, CONTAINERS) and len(value) > _MAX_ITEMS


def near(roots: Holders, skip: type = Job) -> Holders:
    """The holders that are few enough to be looked at in each step. A thorough look takes each other one as a whole."""
    room = iter(range(_MAX_HOLDERS))

    def enters(value: Any) -> bool:
        if isinstance(value[0] if isinstance(value, list | tuple) and value else value, nn.Module | Dataset):
            return not isinstance(value, skip)
        is_table = hasattr(type(value), "__array__")  # a data frame's values are in none of its attributes
        return not (is_long(value) or is_table) and next(room, None) is not None

    return holders_in(roots, enters)


class Changes:
    """`take` is quick, and misses a change inside what is large. `take_inside` reads all of that."""

    def __init__(self, find: Callable[[], Holders], large: tuple[type, ...] = (object,)) -> None:
        """Of the values that are none of the holders, only those of the `large` classes are ever read through."""
        self._find, self._kinds = find, large
        self.caches: set[str] = set()  # the paths of values whose insides do not count
        self._digests: dict[int, tuple[Any, int | None]] = {}  # of the large values, by their ids
        self.search()

    def search(self) -> None:
        self.holders = self._find()
        self._before = {path: dict(contents(holder)) for path, holder in self.holders.items()}
        entered = set(map(id, self.holders.values()))
        values = {
            (path, name): value
            for path, holder in self.holders.items()
            for name, value in members(holder)
            if not (id(value) in entered or isinstance(value, (*SCALARS, *_APART)) or _is_pythons(name))
            and self.path_at((path, name)) not in self.caches
        }
        self._readers = {place: reader for place, value in values.items() if (reader := _quick_reader(value))}
        self._stamps = {place: (values[place], reader()) for place, reader in self._readers.items()}
        self._large = {at: each for at, each in values.items() if isinstance(each, self._kinds) and not _is_small(each)}
        known = self._digests
        self._digests = {id(each): known.get(id(each)) or (each, _digest_of(each)) for each in self._large.values()}
        self._look = self._new_look()

    def take(self) -> dict[Place, Any]:
        """The new values since the last look. One that has gone is GONE."""
        if self._look.holds():
            return {}
        changed = {place: value for place, (value, stamp) in self._stamps.items() if self._readers[place]() != stamp}
        for value in changed.values():
            self._digests.pop(id(value), None)
        needs_search = bool(changed)
        for path, holder in self.holders.items():
            before, now = self._before[path], dict(contents(holder))
            for name in now.keys() | before.keys():
                new, old = now.get(name, GONE), before.get(name, GONE)
                are_scalars = isinstance(new, SCALARS) and type(new) is type(old)
                if not (new is old or (are_scalars and new == old) or _is_pythons(name)):
                    changed[path, name] = new
                    needs_search |= not are_scalars and self.path_at((path, name)) not in self.caches
            self._before[path] = now
        if needs_search:
            self.search()
        self._look = self._new_look()
        return changed

    def take_inside(self, only: Collection[Place] | None = None) -> dict[Place, Any]:
        """The large values that have changed in place since they were last read."""
        large = {place: value for place, value in self._large.items() if only is None or place in only}
        large = {place: value for place, value in large.items() if self.path_at(place) not in self.caches}
        before, self._digests = self._digests, self._digests | {id(v): (v, _digest_of(v)) for v in large.values()}
        return {place: value for place, value in large.items() if self._digests[id(value)][1] != before[id(value)][1]}

    def path_at(self, place: Place) -> str:
        """A container stands for all its items."""
        return place[0] if isinstance(self.holders.get(place[0]), CONTAINERS) else path_of(*place)

    def is_large(self, place: Place) -> bool:
        return place in self._large

    def _new_look(self) -> Look:
        containers = [each for holder in self.holders.values() for each in _containers_of(holder)]
        return Look(containers, list(self._readers.values()))


def _is_pythons(name: Any) -> bool:
    return isinstance(name, str) and name.startswith("__")


def _containers_of(holder: Any) -> list[Any]:
    if isinstance(holder, FunctionType):
        return list(holder.__closure__ or ())
    if isinstance(holder, type):
        return gc.get_referents(vars(holder))  # the dict behind that view
    return [holder if isinstance(holder, CONTAINERS) else getattr(holder, "__dict__", {})]


def _is_small(value: Any) -> bool:
    is_dense = type(value) is Tensor and value.is_cpu and value.layout is torch.strided and not value.is_nested
    return (type(value) is np.ndarray or (is_dense and value.is_contiguous())) and value.nbytes <= SMALL_ARRAY_BYTES


def _quick_reader(value: Any) -> Callable[[], Any] | None:
    if isinstance(value, Tensor):
        return partial(_bytes_of if _is_small(value) else version_of, value)
    return value.tobytes if _is_small(value) else value.__len__ if isinstance(value, CONTAINERS) else None


def _bytes_of(tensor: Tensor) -> bytes:
    return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)


class _Checksum:
    """A file that keeps only that."""

    value = 0

    def write(self, data: Any) -> None:
        self.value = zlib.crc32(data, self.value)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Tensor | np.memmap) or (type(value) is np.ndarray and value.dtype.kind != "O"):
            return str, (digest_of(value) or id(value),)  # which reads no mapped file
        return (str, (id(value),)) if isinstance(value, _APART) and value is not str else NotImplemented


def _digest_of(value: Any) -> int | None:
    """By its pickle, which nothing loads. None for what has none, such as an open file."""
    try:
        _Pickler(checksum := _Checksum(), protocol=5).dump(value)
    except Exception:
        return None
    return checksum.value
