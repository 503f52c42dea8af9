"""What a job's hooks change in its datasets: an epoch, a curriculum's level, an image size, a list of negatives."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from launcher.core.random_state import Generator, set_state, states_of
from launcher.job.holders import PLAIN, Changes, generators_in, holders_in, path_of
from launcher.job.job import Job

_MAX_VALUES = 2**22  # of an array or list that each checkpoint is to hold


class DatasetSettings:
    """Notices such changes, since workers hold older copies of a dataset, and keeps them for a resume.

    What a dataset changes while it loads, such as an open file or a cache, is its own business.
    """

    def __init__(self, datasets: Mapping[str, Dataset]) -> None:
        self._datasets = datasets
        self._watch = Changes(self._holders())
        self._set: dict[str, dict[Any, Any]] = {}  # by holder and name
        self._has_changed = False

    @contextmanager
    def around_hooks(self) -> Iterator[None]:
        self._has_changed |= bool(self._watch.take())
        yield
        if changes := self._watch.take():
            for (path, name), value in changes.items():
                self._set.setdefault(path, {})[name] = value
            self._watch, self._has_changed = Changes(self._holders()), True

    def have_changed(self) -> bool:
        """Since the last call."""
        has_changed, self._has_changed = self._has_changed | bool(self._watch.take()), False
        return has_changed

    def generators(self) -> dict[str, Generator]:
        """Not a stream's, which must be as new when it is read again."""
        indexed = {name: each for name, each in self._datasets.items() if not isinstance(each, IterableDataset)}
        return generators_in(holders_in(indexed, skip=Job))

    def state_dict(self, generators: Mapping[str, Generator]) -> dict[str, Any]:
        return {
            "set": {path: values for path, values in self._set.items() if _can_be_saved(values)},
            "generators": states_of(generators),
        }

    def unsaved(self) -> list[str]:
        """An object is restored whole or not at all: an index must not come back without what it refers to."""
        return [
            path_of(path, name) for path, values in self._set.items() if not _can_be_saved(values) for name in values
        ]

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        holders = self._holders()
        with self.around_hooks():
            for path in state["set"].keys() & holders.keys():
                for name, value in state["set"][path].items():
                    _put(holders[path], name, value)
        for path, generator in self.generators().items():
            if path in state["generators"]:
                set_state(generator, state["generators"][path])

    def _holders(self) -> dict[str, Any]:
        classes = {f"{name}.__class__": type(dataset) for name, dataset in self._datasets.items()}
        return holders_in(dict(self._datasets), skip=Job) | classes


def _can_be_saved(values: Mapping[Any, Any]) -> bool:
    return all(type(name) in (str, int) and _is_plain(value) for name, value in values.items())


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple):
        return len(value) <= _MAX_VALUES and all(type(item) in PLAIN for item in value)
    if type(value) is np.ndarray:
        return value.dtype.kind in "biuf" and value.size <= _MAX_VALUES
    return (type(value) is Tensor and value.is_cpu and value.numel() <= _MAX_VALUES) or type(value) in PLAIN


def _put(holder: Any, name: Any, value: Any) -> None:
    if isinstance(holder, list):
        holder.extend([None] * (name + 1 - len(holder)))
    if isinstance(holder, dict | list):
        holder[name] = value
    else:
        setattr(holder, name, value)
