"""Runs a job over its validation sets."""

import math
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch.utils.data import IterableDataset

from launcher.errors import UserError
from launcher.session.metrics import as_pixels
from launcher.session.rank import RankSession
from launcher.training.job import Job
from launcher.training.model.model import is_sharding
from launcher.training.seeding import Use, mix, seed_all
from launcher.training.step.outputs import read_output
from launcher.training.step.precision import autocast
from launcher.training.tally import Sums, Tally, combine, means
from launcher.training.validation.evaluator import Evaluator, States, flatten
from launcher.training.validation.sources import IndexedSource, Setting, StreamSource, in_lockstep

STOP_CHECK_SECONDS = 0.2

Results = dict[str, float]


class _Part(NamedTuple):
    """One rank's work on one dataset."""

    sums: Sums
    states: States | None


class Validator:
    """Its methods are called on all ranks, with the job in eval mode."""

    def __init__(self, job: Job, session: RankSession) -> None:
        self._job, self._config, self._world, self._tick = job, session.config, session.world, session.progress.tick
        self.datasets = job.val_data()
        if not isinstance(self.datasets, Mapping):
            raise UserError("val_data() must map names to datasets. Return {'name': dataset}.")
        train = self._config.train
        self._is_sharded = is_sharding(session)
        self._seed = mix(train.seed, Use.VALIDATION)
        share = math.ceil(train.batch_size / self._world.size)
        setting = Setting(
            job, train, self._world, self._config.validation.batch_size or train.micro_batch_size or share, self._seed
        )
        self._sources = {
            name: (StreamSource if isinstance(dataset, IterableDataset) else IndexedSource)(dataset, name, setting)
            for name, dataset in self.datasets.items()
        }
        self.previews: dict[str, Any] = {}
        self._next_stop_check = 0.0

    def datasets_by_source(self) -> dict[str, Any]:
        """Under the names that notes and checkpoints give them."""
        return {f"val_data()[{name!r}]": dataset for name, dataset in self.datasets.items()}

    def validate(self, should_stop: Callable[[], bool]) -> Results | None:
        """The results, alike on all ranks, or None if a rank was told to stop."""
        return self._validate(should_stop, None)

    def try_out(self, should_stop: Callable[[], bool], expected: Collection[str]) -> Results | None:
        """Raises what a validation would, from a few batches if those give the `expected` results, or else from all."""
        results = self._validate(should_stop, self._config.validation.trial_batches)
        if results is None or not results.keys() >= set(expected):
            results = self._validate(should_stop, None)
        self.previews.clear()
        return results

    @torch.no_grad()
    def _validate(self, should_stop: Callable[[], bool], batches: int | None) -> Results | None:
        results: Results = {}
        self._world.copy_from_first(self._job.buffers())  # BatchNorm's statistics differ between ranks
        for name in self.datasets:
            own = self._validate_one(name, should_stop, batches)
            if own is None:
                return None
            results |= own
        return results

    def _validate_one(self, name: str, should_stop: Callable[[], bool], batches: int | None) -> Results | None:
        world = self._world
        metric = self._job.evaluator(name)
        evaluator = None if metric is None else Evaluator(metric, name, world.device)
        parts = world.gather_on_first(self._own_part(name, evaluator, should_stop, batches))
        return world.from_first(lambda: _summary(name, evaluator, parts, is_partial=bool(batches)))

    def _own_part(
        self, name: str, evaluator: Evaluator | None, should_stop: Callable[[], bool], limit: int | None
    ) -> _Part | None:
        """None if it was cut short."""
        job, device, source = self._job, self._world.device, self._sources[name]
        guard = source.guard() if limit and not self._is_sharded else None
        tally, has_counted = Tally(), False
        self._next_stop_check = 0.0
        with source.batches(limit) as batches:
            for batch, position, size, counts in in_lockstep(batches, self._world) if self._is_sharded else batches:
                if self._is_told_to_stop(should_stop()):
                    return None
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
                self._tick()
        is_needed = has_counted and not self._world.is_first
        return _Part(tally.take(), evaluator.states() if evaluator and is_needed else None)

    def _is_told_to_stop(self, is_signalled: bool) -> bool:
        if self._config.train.even_shards or self._is_sharded:  # collectives need all ranks to leave together
            return any(self._world.gather(is_signalled))
        if not is_signalled and time.monotonic() < self._next_stop_check:
            return False
        self._next_stop_check = time.monotonic() + STOP_CHECK_SECONDS
        return self._world.any_has_raised("stop", is_signalled)  # no collective: ranks differ in their batches


def _summary(name: str, evaluator: Evaluator | None, parts: list[_Part | None], is_partial: bool) -> Results | None:
    """None if a rank was cut short, or if a part of the data is too little for the evaluator."""
    whole = [part for part in parts if part]
    if len(whole) < len(parts):
        return None
    results = means(combine(part.sums for part in whole), f"val/{name}/")
    if evaluator is None:
        return results
    evaluator.merge([part.states for part in whole if part.states])
    try:
        computed = evaluator.compute()
    except Exception:
        if is_partial:
            return None
        raise
    return results | flatten(computed, f"val/{name}/")
