"""Turns a request into a batch that does not depend on which process loads it."""

import random
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, TensorDataset

from launcher.core.owners import generators_in, holders_in
from launcher.core.random_state import Generator, set_state, state_of
from launcher.data.held import Held
from launcher.job.data.sampler import Request
from launcher.job.job import Job, overrides
from launcher.job.seeding import Use, mix, mix_each, reseed, seed_all, seed_numpy

_NOT_INDEXABLE = (torch.uint16, torch.uint32, torch.uint64)  # by a tensor, in older versions of torch

_IDLE_SEED = 0x6A09E667  # any that a dataset is unlikely to choose


class Batches:
    """Each sample is seeded by its position in the run."""

    def __init__(self, dataset: Dataset, job: Job, seed: int) -> None:
        self._dataset, self._job, self._seed = dataset, job, seed
        self._draws = not getattr(dataset, "deterministic", False)
        self._seeder = SampleSeeder(dataset)
        self._collate_may_draw = overrides(job, "collate")
        self._dataset_generators = _OwnGenerators(dataset if self._draws else None, skip=Job)
        self._job_generators = _OwnGenerators(job if self._collate_may_draw else None, skip=Dataset)

    def __call__(self, request: Request) -> Any:
        if not self._collate_may_draw and (tables := _plain_tables(self._dataset)):
            rows = torch.from_numpy(np.array(request.indices))
            return [table[rows] for table in tables]  # as collating the samples would give them
        if self._draws:
            samples = self._dataset_generators.lend_to(self._seeded_samples, request)
        elif fetch_all := getattr(self._dataset, "__getitems__", None):
            samples = fetch_all(request.indices)
        else:
            dataset = self._dataset
            samples = [dataset[index] for index in request.indices]
        return self.collate(samples, request.position)

    def collate(self, samples: list[Any], position: int) -> Any:
        if not self._collate_may_draw:
            return self._job.collate(samples)
        return self._job_generators.lend_to(self._seeded_collate, samples, position)

    def _seeded_samples(self, generators: list[Generator], request: Request) -> list[Any]:
        positions = range(request.position, request.position + len(request.indices))
        return self._seeder.fetch(request.indices, mix_each((self._seed, Use.SAMPLE), positions), generators)

    def _seeded_collate(self, generators: list[Generator], samples: list[Any], position: int) -> Any:
        seed = mix(self._seed, Use.COLLATE, position)
        seed_all(seed)
        reseed(generators, seed)
        return self._job.collate(samples)


def _plain_tables(dataset: Dataset) -> tuple[torch.Tensor, ...]:
    """The tensors of a TensorDataset, if a batch can be taken from each in one call."""
    tables = dataset.tensors if type(dataset) is TensorDataset else ()
    return tables if all(map(_is_plain, tables)) else ()


def _is_plain(table: torch.Tensor) -> bool:
    is_dense = type(table) is torch.Tensor and table.layout is torch.strided and table.is_contiguous()
    return is_dense and table.is_cpu and table.dtype not in _NOT_INDEXABLE


def generators_for_samples(owner: Any, skip: type) -> list[Generator]:
    """With those in its code's globals. These come last, since the order decides the seeds."""
    found = list(generators_in(holders_in({"": owner}, lambda each: not isinstance(each, skip))).values())
    found += [each for each in Held({"": owner}).generators() if each not in found]
    return [each for each in found if str(getattr(each, "device", "cpu")) == "cpu"]  # a worker cannot use CUDA


class _OwnGenerators:
    """Those in an object. Some make theirs at the first use, as Hugging Face's collators do."""

    def __init__(self, owner: Any, skip: type) -> None:
        self._owner, self._skip, self._is_first_use = owner, skip, True
        self._generators = generators_for_samples(self._owner, self._skip)

    def lend_to(self, work: Callable[..., Any], *arguments: Any) -> Any:
        """Leaves them as they were: the job's other code may draw from them too, and sees no worker's draws."""
        states = [(each, state_of(each)) for each in self._generators]
        result = work(self._generators, *arguments)
        for generator, state in states:
            set_state(generator, state)
        if self._is_first_use:
            self._is_first_use = False
            known, self._generators = self._generators, generators_for_samples(self._owner, self._skip)
            if len(self._generators) > len(known):
                return self.lend_to(work, *arguments)
        return result


class _IdleGenerator:
    """A global one. Between `rest` and `was_used`, it notices if anything draws from it or reads its state."""

    def __init__(self, module: ModuleType, seed: Callable[[int], None], state_getter: str) -> None:
        self._module, self.seed, self._getter = module, seed, state_getter
        self._first_draw = -1, 0.0  # after that seed

    def rest(self, seed: int) -> None:
        if self._first_draw[0] != seed:
            self.seed(seed)
            self._first_draw = seed, self._module.random()
        self.seed(seed)
        self._get_state, self._was_read = getattr(self._module, self._getter), False
        setattr(self._module, self._getter, self._read)

    def was_used(self) -> bool:
        setattr(self._module, self._getter, self._get_state)
        return self._was_read or self._module.random() != self._first_draw[1]

    def _read(self, *arguments: Any, **options: Any) -> Any:
        self._was_read = True
        return self._get_state(*arguments, **options)


class SampleSeeder:
    """Seeding NumPy and `random` takes longer than many a sample. So after the first batch, an unused one lies idle.

    A later batch that uses it is loaded again. torch's is always seeded: a dataset may read `torch.initial_seed()`.
    """

    def __init__(self, dataset: Dataset) -> None:
        self._dataset, self._is_first = dataset, True
        self._idle = [
            _IdleGenerator(np.random, seed_numpy, "get_state"),
            _IdleGenerator(random, random.seed, "getstate"),
        ]
        self._seeders: list[Callable[[int], Any]] = [torch.default_generator.manual_seed]

    def fetch(self, indices: list[int], seeds: list[int], own: list[Generator]) -> list[Any]:
        """`own` are the generators that the dataset has made for itself."""
        if self._is_first:
            self._is_first = False
            return [self._try([index], [seed], own, seed)[0][0] for index, seed in zip(indices, seeds, strict=True)]
        samples, has_used_one = self._try(indices, seeds, own, _IDLE_SEED)
        return self.fetch(indices, seeds, own) if has_used_one else samples

    def _try(
        self, indices: list[int], seeds: list[int], own: list[Generator], idle_seed: int
    ) -> tuple[list[Any], bool]:
        seeders = [*self._seeders, lambda seed: reseed(own, seed)] if own else self._seeders
        samples, dataset = [], self._dataset
        for generator in self._idle:
            generator.rest(idle_seed)
        try:
            for index, seed in zip(indices, seeds, strict=True):
                for seeder in seeders:
                    seeder(seed)
                samples.append(dataset[index])
        finally:
            used = [generator for generator in self._idle if generator.was_used()]
        for generator in used:
            self._idle.remove(generator)
            self._seeders.append(generator.seed)
        return samples, bool(used)
