"""Runs a job over its validation sets."""

import math
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch

from launcher.errors import UserError
from launcher.session.metrics import as_pixels
from launcher.session.rank import RankSession
from launcher.training.data.batches import Batches
from launcher.training.data.loading import loading
from launcher.training.data.sampler import size_of
from launcher.training.job import Job
from launcher.training.seeding import Use, mix, seed_all
from launcher.training.step.collectives import UnevenShardsGuard
from launcher.training.step.outputs import read_output
from launcher.training.step.precision import autocast
from launcher.training.tally import Sums, Tally, combine, means
from launcher.training.validation.evaluator import Evaluator, States, flatten
from launcher.training.validation.shards import Shard, sample_of, shard_of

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
        for name in self.datasets:
            if self._size(name) == 0:
                raise UserError(f"The validation set {name!r} is empty. Give it samples, or leave it out.")
        self.previews: dict[str, Any] = {}
        self._seed = mix(self._config.train.seed, Use.VALIDATION)
        self._next_stop_check = 0.0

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
        shard = self._shard(name, world.rank)
        guard: AbstractContextManager[Any] = nullcontext()
        if batches:
            shard = sample_of(shard, batches)
            guard = self._guard(name)
        parts = world.gather_on_first(self._own_part(name, shard, evaluator, should_stop, guard))
        return world.from_first(lambda: _summary(name, evaluator, parts, is_partial=bool(batches)))

    def _own_part(
        self,
        name: str,
        shard: Shard,
        evaluator: Evaluator | None,
        should_stop: Callable[[], bool],
        guard: AbstractContextManager[Any],
    ) -> _Part | None:
        """None if it was cut short."""
        job, train, device = self._job, self._config.train, self._world.device
        tally = Tally()
        source = Batches(self.datasets[name], job, self._seed)
        self._next_stop_check = 0.0
        with loading(source, shard.requests, min(train.workers, len(shard.requests)), device) as batches:
            for index, (request, batch) in enumerate(zip(shard.requests, batches, strict=False)):
                if self._is_told_to_stop(should_stop()):
                    return None
                seed_all(mix(self._seed, Use.FORWARD, request.position), device)
                with autocast(train, device), guard:
                    result = read_output(job(batch), len(request.indices))
                if index < shard.counted:
                    tally.add(result.values, result.weight)
                    if evaluator:
                        evaluator.update(batch, result.output)
                if request.position == 0 and self._world.is_first:
                    pictures = {f"val/{name}/{key}": each for key, each in job.preview(batch, result.output).items()}
                    self.previews |= {key: as_pixels(key, picture) for key, picture in pictures.items()}
                self._tick()
        has_states = evaluator and shard.counted and not self._world.is_first
        return _Part(tally.take(), evaluator.states() if evaluator and has_states else None)

    def _is_told_to_stop(self, is_signalled: bool) -> bool:
        if self._config.train.even_shards:  # the job's own collectives need all ranks to leave at the same batch
            return any(self._world.gather(is_signalled))
        if not is_signalled and time.monotonic() < self._next_stop_check:
            return False
        self._next_stop_check = time.monotonic() + STOP_CHECK_SECONDS
        return self._world.any_has_raised("stop", is_signalled)  # no collective: ranks differ in their batches

    def _size(self, name: str) -> int:
        return size_of(self.datasets[name], f"val_data()[{name!r}]")

    def _shard(self, name: str, rank: int) -> Shard:
        train, ranks = self._config.train, self._world.size
        size = self._config.validation.batch_size or train.micro_batch_size or math.ceil(train.batch_size / ranks)
        return shard_of(self._size(name), size, rank, ranks, train.even_shards)

    def _guard(self, name: str) -> AbstractContextManager[Any]:
        world = self._world
        if self._config.train.even_shards or self._size(name) % world.size == 0:
            return nullcontext()
        first, last = self._shard(name, 0), self._shard(name, world.size - 1)
        return UnevenShardsGuard(world, passes_differ=len(first.requests) != len(last.requests))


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
