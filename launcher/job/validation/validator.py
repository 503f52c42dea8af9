"""Runs a job over its validation sets."""

import math
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack, nullcontext
from typing import Any, NamedTuple

import torch
from torch.utils.data import IterableDataset

from launcher.core.digest import digest
from launcher.core.lines import Tally, combine, means
from launcher.core.metrics import as_pixels
from launcher.core.rank import Rank
from launcher.errors import UserError
from launcher.job.data.settings import DatasetSettings
from launcher.job.data.stream_reading import ranks_have_parted
from launcher.job.job import Job
from launcher.job.model.model import is_sharding
from launcher.job.seeding import Use, mix, seed_all
from launcher.job.step.outputs import read_output
from launcher.job.step.precision import autocast
from launcher.job.validation.bookmark import START, Bookmark, Place
from launcher.job.validation.evaluator import Evaluator, States, flatten
from launcher.job.validation.sources import IndexedSource, Setting, StreamSource, in_lockstep
from launcher.job.world import copy_from_first, gather_objects_on_first

STOP_CHECK_SECONDS = 0.2

Results = dict[str, float]


class _Part(NamedTuple):
    """One rank's work on one dataset."""

    place: Place
    is_whole: bool
    states: States | None
    digest: str  # of what all ranks must have read alike


class Validator:
    """Its methods are called on all ranks, with the job in eval mode."""

    def __init__(self, job: Job, rank: Rank, settings: DatasetSettings) -> None:
        self._settings = settings
        self._job, self._config, self._world, self._tick = job, rank.config, rank.world, rank.progress.tick
        self.datasets = job.val_data()
        if not isinstance(self.datasets, Mapping):
            raise UserError("val_data() must map names to datasets. Return {'name': dataset}.")
        train = self._config.train
        self._is_sharded = is_sharding(rank)
        self._seed = mix(train.seed, Use.VALIDATION)
        share = math.ceil(train.batch_size / self._world.size)
        batch_size = self._config.validation.batch_size or train.micro_batch_size or share
        setting = Setting(job, train, self._world, batch_size, self._seed, self._tick)
        self._layout = [self._world.size, batch_size, train.even_shards, train.workers]
        self._sources = {
            name: (StreamSource if isinstance(dataset, IterableDataset) else IndexedSource)(dataset, name, setting)
            for name, dataset in self.datasets.items()
        }
        self.previews: dict[str, Any] = {}
        self._next_stop_check = 0.0

    def datasets_by_source(self) -> dict[str, Any]:
        """Under the names that notes and checkpoints give them."""
        return {f"val_data()[{name!r}]": dataset for name, dataset in self.datasets.items()}

    def validate(self, should_stop: Callable[[], bool], bookmark: Bookmark) -> Results | None:
        """The results, alike on all ranks, or None if a rank was told to stop. The bookmark then has the work done."""
        results = self._validate(should_stop, None, bookmark)
        if results is not None:
            bookmark.remove()
        return results

    def try_out(self, should_stop: Callable[[], bool], expected: Collection[str]) -> Results | None:
        """Raises what a validation would, from a few batches if those give the `expected` results, or else from all."""
        results = self._validate(should_stop, self._config.validation.trial_batches)
        if results is None or not results.keys() >= set(expected):
            results = self._validate(should_stop, None)
        self.previews.clear()
        return results

    @torch.no_grad()
    def _validate(
        self, should_stop: Callable[[], bool], limit: int | None, bookmark: Bookmark | None = None
    ) -> Results | None:
        copy_from_first(self._world, self._job.buffers())  # BatchNorm's statistics differ between ranks
        if bookmark:
            bookmark.open(self._layout)
            self.previews = bookmark.previews
        results, finished = (bookmark.results, bookmark.finished) if bookmark else ({}, [])
        for name in [name for name in self.datasets if name not in finished]:
            own = self._validate_one(name, should_stop, limit, bookmark)
            if own is None:
                return None
            results |= own
            finished.append(name)
        return results

    def _validate_one(
        self, name: str, should_stop: Callable[[], bool], limit: int | None, bookmark: Bookmark | None
    ) -> Results | None:
        world = self._world
        metric = self._job.evaluator(name)
        evaluator = None if metric is None else Evaluator(metric, name, world)
        start = bookmark.take_place() if bookmark else START
        if evaluator:
            evaluator.go_on_from(start.evaluator)
        own = self._own_part(name, evaluator, should_stop, limit, start)
        parts = gather_objects_on_first(world, own)
        results = world.from_first(lambda: _summary(name, evaluator, parts, is_partial=bool(limit)))
        if results is None and bookmark:
            bookmark.store(lambda: self._place_to_keep(name, own.place, evaluator))
        return results

    def _place_to_keep(self, name: str, place: Place, evaluator: Evaluator | None) -> Place:
        if not self._sources[name].repeats:
            raise UserError(f"val_data()[{name!r}] gives other items each time that it is read")
        return place._replace(evaluator=evaluator.changes() if evaluator else {})

    def _own_part(
        self, name: str, evaluator: Evaluator | None, should_stop: Callable[[], bool], limit: int | None, start: Place
    ) -> _Part:
        job, device, source = self._job, self._world.device, self._sources[name]
        guard = source.guard() if limit and not self._is_sharded else None
        tally, is_whole = Tally(), True
        done, tally.sums, has_counted = start.batches, dict(start.sums), start.has_counted
        self._next_stop_check = 0.0
        with ExitStack() as loader:
            with self._settings.loading():
                batches = loader.enter_context(source.batches(limit, done))
            batches = batches if self._config.train.workers else self._settings.loaded(batches, name)
            for batch, position, size, counts in in_lockstep(batches, self._world) if self._is_sharded else batches:
                if self._is_told_to_stop(should_stop()):
                    is_whole = False
                    break
                seed_all(mix(self._seed, Use.FORWARD, position), device)
                with autocast(self._config.train, device), guard or nullcontext():
                    result = read_output(job(batch), size)
                if counts and not has_counted and self._world.is_first:
                    pictures = {f"val/{name}/{key}": each for key, each in job.preview(batch, result.output).items()}
                    self.previews |= {key: as_pixels(key, picture) for key, picture in pictures.items()}
                if counts:
                    has_counted = True
                    tally.add(result.values, result.weight)
                    if evaluator:
                        evaluator.update(batch, result.output)
                done += 1
                self._tick()
        is_needed = is_whole and has_counted and not self._world.is_first
        states = evaluator.states() if evaluator and is_needed else None
        return _Part(Place(done, tally.take(), has_counted, {}), is_whole, states, digest(source.digests))

    def _is_told_to_stop(self, is_signalled: bool) -> bool:
        if self._config.train.even_shards or self._is_sharded:  # collectives need all ranks to leave together
            return any(self._world.gather(is_signalled))
        if not is_signalled and time.monotonic() < self._next_stop_check:
            return False
        self._next_stop_check = time.monotonic() + STOP_CHECK_SECONDS
        return self._world.any_has_raised("stop", is_signalled)  # no collective: ranks differ in their batches


def _summary(name: str, evaluator: Evaluator | None, parts: list[_Part], is_partial: bool) -> Results | None:
    """None if a rank was cut short, or if a part of the data is too little for the evaluator."""
    if not all(part.is_whole for part in parts):
        return None
    if len({part.digest for part in parts}) > 1:
        raise ranks_have_parted(f"val_data()[{name!r}]")
    results = means(combine(part.place.sums for part in parts), f"val/{name}/")
    if evaluator is None:
        return results
    evaluator.merge([part.states for part in parts if part.states])
    try:
        computed = evaluator.compute()
    except Exception:
        if is_partial:
            return None
        raise
    return results | flatten(computed, f"val/{name}/")
