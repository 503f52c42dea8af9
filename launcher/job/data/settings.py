"""What a job's hooks change in its datasets: an epoch, a curriculum's level, an image size, a list of negatives."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from launcher.core.owners import is_named
from launcher.core.random_state import Generator, set_state, states_of
from launcher.errors import UserError, listed
from launcher.job.holders import GONE, PLAIN, Changes, contents, generators_in, holders_in, path_of
from launcher.job.job import Job

_MAX_VALUES = 2**22  # of an array or list that each checkpoint is to hold


class DatasetSettings:
    """Notices such changes, since workers hold older copies of a dataset, and keeps them for a resume.

    What a dataset changes while it loads, such as an open file or a cache, is its own business.
    """

    def __init__(self, datasets: Mapping[str, Dataset], left_out: Collection[str]) -> None:
        self._datasets, self._left_out = datasets, left_out
        self._watch = Changes(holders := self._holders())
        self._first = {path: dict(contents(holder)) for path, holder in holders.items()}
        self._expected: list[str] = []  # what hooks had set before the resume, and no checkpoint holds
        self._set: dict[str, dict[Any, Any]] = {}  # by holder and name
        self._has_changed = False

    @contextmanager
    def around_hooks(self) -> Iterator[None]:
        self._has_changed |= bool(self._watch.take())
        yield
        if changes := self._watch.take():
            for (path, name), value in changes.items():
                self._set.setdefault(path, {})[name] = value
                is_as_at_first = value is self._first.get(path, {}).get(name, GONE) and not _is_plain(value)
                if is_as_at_first or is_named(path, str(name), self._left_out):
                    del self._set[path][name]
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
        unsaved = [path for path, values in self._set.items() if not _can_be_saved(values)]
        return sorted({*self._expected, *(path_of(path, name) for path in unsaved for name in self._set[path])})

    def expect(self, unsaved: list[str]) -> None:
        self._expected = [path for path in unsaved if not is_named("", path, self._left_out)]

    def check(self, source: str) -> None:
        """Before the datasets of that `source` are read, hooks must have set again what could not be restored."""
        again = {path_of(path, name) for path, values in self._set.items() for name in values}
        self._expected = [path for path in self._expected if path not in again]
        if lost := [path for path in self._expected if path.startswith(source)]:
            raise UserError(
                f"A hook had set {listed(lost)}, which no checkpoint can hold, and none has set it again since the "
                "resume. Set it in a callback's on_train_start too, from its progress. If it does not matter, resume "
                f"with checkpoint.leave_out=[{lost[0].rpartition('.')[2]}]."
            )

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
    if type(value) in PLAIN or isinstance(value, np.number):
        return True
    if type(value) in (list, tuple, set, dict):
        return len(value) <= _MAX_VALUES and all(map(_is_plain, value.items() if type(value) is dict else value))
    if type(value) is np.ndarray:
        return value.dtype.kind in "biuf" and value.size <= _MAX_VALUES
    return type(value) is Tensor and value.is_cpu and value.numel() <= _MAX_VALUES


def _put(holder: Any, name: Any, value: Any) -> None:
    if isinstance(holder, list):
        holder.extend([None] * (name + 1 - len(holder)))
    if isinstance(holder, dict | list):
        holder[name] = value
    else:
        setattr(holder, name, value)
