"""Seeds each sample, without paying for the generators that a dataset never uses.

Seeding NumPy and `random` costs more than a sample from memory does. The samples are the same as if both were seeded.
"""

import random
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from types import ModuleType
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from torch.utils.data import Dataset

from launcher.job.objects.generators import Generator, reseed
from launcher.job.seeding import seed_numpy

WATCHED_SAMPLES = 100
_IDLE_SEED = 0x6A09E667  # any that a dataset is unlikely to choose


class _GlobalGenerator(NamedTuple):
    module: ModuleType
    seed: Callable[[int], None]
    state_getter: str

    def first_draw(self, seed: int) -> float:
        self.seed(seed)
        return self.module.random()


_GLOBAL_GENERATORS = (
    _GlobalGenerator(np.random, seed_numpy, "get_state"),
    _GlobalGenerator(random, random.seed, "getstate"),
)


class SampleSeeder:
    """The first samples get every seed, and show which generators are used. From then on, the others lie idle.

    A batch that draws from an idle one after all is loaded again. torch's is always seeded, as a dataset may only read
    `torch.initial_seed()`.
    """

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self._samples_to_watch = WATCHED_SAMPLES
        self._idle = list(_GLOBAL_GENERATORS)
        self._seeders: list[Callable[[int], Any]] = [torch.default_generator.manual_seed]

    def fetch(self, indices: list[int], seeds: list[int], own: list[Generator]) -> list[Any]:
        """`own` are the generators that the dataset has made for itself."""
        seeders = [*self._seeders, lambda seed: reseed(own, seed)] if own else self._seeders
        if self._samples_to_watch > 0 and self._idle:
            self._samples_to_watch -= len(indices)
            return self._fetch_watching(indices, seeds, seeders)
        for generator in self._idle:
            generator.seed(_IDLE_SEED)
        samples = self._fetch(indices, seeds, seeders)
        if used := [each for each in self._idle if each.module.random() != _idle_draw(each)]:
            self._wake(used)
            return self.fetch(indices, seeds, own)
        return samples

    def _fetch(self, indices: list[int], seeds: list[int], seeders: list[Callable[[int], Any]]) -> list[Any]:
        samples, dataset = [], self._dataset
        for index, seed in zip(indices, seeds, strict=True):
            for seeder in seeders:
                seeder(seed)
            samples.append(dataset[index])
        return samples

    def _fetch_watching(self, indices: list[int], seeds: list[int], seeders: list[Callable[[int], Any]]) -> list[Any]:
        """A dataset that reads a generator's state uses it too, though it may leave it as it was."""
        samples, used = [], set()
        seeders = [*seeders, *(each.seed for each in self._idle)]
        with ExitStack() as stack:
            getters = {each: stack.enter_context(_spying_on(each.module, each.state_getter)) for each in self._idle}
            for index, seed in zip(indices, seeds, strict=True):
                samples += self._fetch([index], [seed], seeders)
                used |= {each for each in self._idle if each.module.random() != each.first_draw(seed)}
        self._wake([each for each, getter in getters.items() if each in used or getter.called])
        return samples

    def _wake(self, generators: list[_GlobalGenerator]) -> None:
        for generator in generators:
            self._idle.remove(generator)
            self._seeders.append(generator.seed)


@cache
def _idle_draw(generator: _GlobalGenerator) -> float:
    return generator.first_draw(_IDLE_SEED)


def _spying_on(module: ModuleType, name: str) -> Any:
    return patch.object(module, name, wraps=getattr(module, name))
