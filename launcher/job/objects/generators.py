"""Random number generators that a job or a dataset has made for itself, which the global seeds do not reach."""

import random
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from launcher.core.random_state import Generator, set_state, state_of
from launcher.job.objects.attributes import members, path_of
from launcher.job.seeding import mix


def generators_in(holders: Mapping[str, Any]) -> dict[str, Generator]:
    global_ones = (torch.default_generator, np.random.random.__self__, random.random.__self__)  # type: ignore[attr-defined]
    return {
        path_of(path, name): value
        for path, holder in holders.items()
        for name, value in members(holder)
        if isinstance(value, Generator) and not isinstance(value, random.SystemRandom) and value not in global_ones
    }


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
