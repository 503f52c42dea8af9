"""What a job changes in what its batches are made from: a curriculum's level, an image size, a list of negatives."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import repeat
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.data import Dataset, IterableDataset

from launcher.core.nested import as_plain
from launcher.core.owners import Holders, contents, generators_in, holders_in, is_named, path_of, put, walk_owners
from launcher.core.plain_values import assign
from launcher.core.random_state import Generator, set_state, states_of
from launcher.core.rank import Rank
from launcher.errors import UserError, listed
from launcher.job.callbacks import Callback
from launcher.job.data.changes import CONTAINERS, GONE, Changes, Place, is_long, near
from launcher.job.data.reads import JobReads, Reads
from launcher.job.job import Job

_MAX_VALUES = 2**22  # of an array or list that each checkpoint is to hold
_PLAIN = (bool, int, float, str, type(None))
_TRAINING, _VALIDATION = "train_data()", "val_data()"


class DatasetSettings:
    """Watches the datasets, the globals of the user's code and what workers read of the job. It saves the datasets'.

    What loading a batch changes, such as an open file or a cache, is the dataset's own business. All else is the job's.
    """

    def __init__(self, job: Job, rank: Rank) -> None:
        self._job, self._remark, self._has_workers = job, rank.progress.remark, rank.config.train.workers > 0
        self._left_out = rank.config.checkpoint.leave_out
        self.reads = JobReads(job)
        self.not_to_save = set(self._left_out)  # with the globals that only loading has changed
        self._plain: dict[str, Any] | None = None  # a copy of `_set`, until that changes
        self._by_the_job: set[str] = set()
        self._set: dict[str, dict[Any, Any]] = {}  # in the datasets, by holder and name
        self._expected: list[str] = []  # what the job had set before the resume, and no checkpoint holds
        self._outdated: dict[Changes, str] = {}  # in the workers, by who has seen it
        self._moving: set[Place] = set()  # large values that change inside an epoch, and so are read in each step
        self._loaded: set[str] = set()  # the sources that have given a batch
        self._restarts_in_a_row = 0
        self._is_inside_epoch = self._knows_what_moves = False
        self._missed: list[str] = []  # by the workers. These stay, so that no survivor saves what was trained since
        self._has_loaded_unchecked = False  # workers have, since large values were last read

    def watch(self, datasets: dict[str, Dataset], globals_: Callable[[], Holders], has_hooks: bool) -> None:
        def in_globals() -> Holders:
            apart = Dataset, Job, Callback
            owners = walk_owners(globals_(), {}, self._left_out, is_long, apart)
            return {each.path: each.thing for each in owners}

        self._datasets, self._refresh_closures = datasets, globals_
        self._classes = {f"{name}.__class__": type(dataset) for name, dataset in datasets.items()}
        self._can_set = has_hooks or any(isinstance(each, Dataset) for each in holders_in({"": self._job}).values())
        self._data = Changes(lambda: near({"": datasets}) | self._classes, (object,) * self._can_set)
        self._globals = Changes(in_globals, (Tensor, np.ndarray, *CONTAINERS) * self._can_set)
        self._read = Changes(lambda: near({"job": self.reads.values}, skip=nn.Module))
        self._first = {path: dict(contents(holder)) for path, holder in self._data.holders.items()}

    def start_step(self, starts_epoch: bool) -> None:
        """Before its first batch. The first look between two steps of an epoch shows what changes in each one."""
        self.check(_TRAINING)
        if self._has_workers:
            self._look(is_thorough := starts_epoch or not self._knows_what_moves)
            self._knows_what_moves |= self._is_inside_epoch
            self._is_inside_epoch, self._has_loaded_unchecked = True, not is_thorough

    def end_epoch(self) -> None:
        """After its last batch, and before the hooks that follow."""
        if self._has_workers:
            self._look(is_thorough=True)
            self._is_inside_epoch = False

    def are_workers_outdated(self, only_the_job: bool = False) -> bool:
        """Since the last call. `only_the_job` leaves the datasets and the globals aside."""
        self._look()
        outdated, self._outdated = self._outdated, {}
        path = outdated.get(self._read) if only_the_job else next(iter(outdated.values()), None)
        self._restarts_in_a_row = self._restarts_in_a_row + 1 if path else 0
        if self._restarts_in_a_row == 10:
            self._remark(f"{path} changes in each step, so the workers start anew in each. train.workers=0 is faster.")
        return path is not None

    def add_reads(self, reads: Reads) -> None:
        """They may have changed since the fork, so the workers must start anew."""
        self.reads.add(reads)
        self._read.search()

    @contextmanager
    def loading(self, is_first: bool = False) -> Iterator[None]:
        """Goes around what a dataset or `collate` does in the rank's own process. The first time shows their caches."""
        if not (is_first or self._can_set):
            yield
            return
        self._look(is_thorough := is_first and not self._has_workers)
        try:
            yield
        finally:
            self._refresh_closures()
            for changes in (self._data, self._globals):
                found = changes.take() | (changes.take_inside() if is_thorough else {})
                changes.caches.update(map(changes.path_at, found))
            self.not_to_save |= self._globals.caches - self._by_the_job

    def loaded(self, batches: Iterator[Any], source: str = _TRAINING) -> Iterator[Any]:
        """`batches`, each taken under `loading`. No generator, whose frame would keep a batch on the GPU."""

        def take(batches: Iterator[Any]) -> Any:
            if source in self._loaded and not self._can_set:
                return next(batches)
            with self.loading(is_first=source not in self._loaded):
                self._loaded.add(source)
                return next(batches)

        return map(take, repeat(batches))  # which ends where they do

    def in_globals(self) -> Holders:
        return self._globals.holders

    def generators(self) -> dict[str, Generator]:
        """Not a stream's, which must be as new when it is read again."""
        indexed = {name: each for name, each in self._datasets.items() if not isinstance(each, IterableDataset)}
        return generators_in(holders_in(indexed, _is_no_job))

    def state_dict(self, generators: Mapping[str, Generator], is_thorough: bool = True) -> dict[str, Any]:
        if self._can_set:
            self._look(is_thorough)
        if self._plain is None:
            saved = {path: values for path, values in self._set.items() if _can_be_saved(values)}
            same = [(path, name) for path in saved for name in saved[path] if self._is_the_first(path, name)]
            state = {"set": saved, "in_place": same, "generators": {}}
            self._plain = as_plain(state, convert=lambda tensor, key: tensor.clone())
        return self._plain | {"generators": as_plain(states_of(generators))} if generators else self._plain

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        holders = holders_in({"": self._datasets}, _is_no_job) | self._classes
        for path in sorted(state["set"].keys() & holders.keys(), reverse=True):  # a whole container after its items
            for name, value in state["set"][path].items():
                if (path, name) in state.get("in_place", ()):
                    assign(holders[path], name, "in place", value)
                else:
                    _put(holders[path], name, value)
        self._look(is_thorough=bool(state.get("in_place")))
        for path, generator in self.generators().items():
            if path in state["generators"]:
                set_state(generator, state["generators"][path])

    def unsaved(self) -> list[str]:
        """An object is restored whole or not at all: an index must not come back without what it refers to."""
        unsaved = [path for path, values in self._set.items() if not _can_be_saved(values)]
        return sorted({*self._expected, *(path_of(path, name) for path in unsaved for name in self._set[path])})

    def expect(self, unsaved: list[str]) -> None:
        self._expected = [path for path in unsaved if not is_named("", path, self._left_out)]

    def check(self, source: str = _VALIDATION) -> None:
        """Before the datasets of that `source` are read, hooks must have set again what could not be restored."""
        if not any(path.startswith(source) for path in self._expected):
            return
        self._look(is_thorough=True)
        again = {path_of(path, name) for path, values in self._set.items() for name in values}
        self._expected = [path for path in self._expected if path not in again]
        if lost := [path for path in self._expected if path.startswith(source)]:
            raise UserError(
                f"A hook had set {listed(lost)}, which no checkpoint can hold, and none has set it again since the "
                "resume. Set it in a callback's on_train_start too, from its progress. If it does not matter, resume "
                f"with checkpoint.leave_out=[{lost[0].rpartition('.')[2]}]."
            )

    def _look(self, is_thorough: bool = False) -> None:
        """Takes all changes for the job's."""
        self._refresh_closures()
        self.reads.refresh()
        for changes in (self._data, self._globals, self._read):
            found = changes.take()
            if is_thorough or self._moving:
                inside = changes.take_inside(None if is_thorough else self._moving)
                self._refuse_if_late(inside.keys() - self._moving)
                self._moving.update(inside if self._is_inside_epoch else ())
                found |= inside
            for place, value in found.items():
                self._note(changes, place, value)
        self._has_loaded_unchecked &= not is_thorough

    def _note(self, changes: Changes, place: Place, value: Any) -> None:
        path, name = place
        self._by_the_job.add(whole := changes.path_at(place))
        if whole in changes.caches and whole not in self._left_out:
            self.not_to_save.discard(whole)
        if not path_of(*place).startswith(_VALIDATION):  # each validation has new workers
            self._outdated[changes] = path_of(path, name)
        if changes is self._data and self._can_set:
            self._set.setdefault(path, {})[name], self._plain = value, None
            is_as_at_first = self._is_the_first(path, name) and not (_is_plain(value) or changes.is_large(place))
            if is_as_at_first or is_named(path, str(name), self._left_out):
                del self._set[path][name]

    def _refuse_if_late(self, places: set[Place]) -> None:
        names = [path_of(*place) for place in places if not is_named(place[0], str(place[1]), self._left_out)]
        if self._has_loaded_unchecked:
            self._missed += sorted(each for each in names if not each.startswith(_VALIDATION))
        if self._missed:
            raise UserError(
                f"The job has changed {listed(self._missed)} in place inside an epoch, and the workers have gone on "
                "with the old values. Assign a changed copy, change it between epochs, or set train.workers=0."
            )

    def _is_the_first(self, path: str, name: Any) -> bool:
        return self._set[path][name] is self._first.get(path, {}).get(name, GONE)


def _is_no_job(value: Any) -> bool:
    return not isinstance(value, Job)


def _can_be_saved(values: Mapping[Any, Any]) -> bool:
    return all(type(name) in (str, int) and _is_plain(value) for name, value in values.items())


def _is_plain(value: Any) -> bool:
    if type(value) in _PLAIN or isinstance(value, np.number):
        return True
    if type(value) in (list, tuple, set, dict):
        return len(value) <= _MAX_VALUES and all(map(_is_plain, value.items() if type(value) is dict else value))
    if type(value) is np.ndarray:
        return value.dtype.kind in "biuf" and value.size <= _MAX_VALUES
    return type(value) is Tensor and value.is_cpu and value.numel() <= _MAX_VALUES


def _put(holder: Any, name: Any, value: Any) -> None:
    if isinstance(holder, list):
        holder.extend([None] * (name + 1 - len(holder)))
    put(holder, name, value)
