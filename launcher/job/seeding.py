"""Random numbers come from a position in the run, so that no generator's state has to be saved."""

import math
import random
from collections.abc import Iterable
from enum import IntEnum
from functools import lru_cache, reduce
from typing import Any

import numpy as np
import torch

from launcher.core import rnn_dropout
from launcher.core.random_state import Generator

_MASK = 2**64 - 1
_START = 0x9E3779B97F4A7C15
_BLOCK = 2048


class Use(IntEnum):
    """Keeps the streams apart. Checkpoints rely on these values and on `mix`: never change them."""

    START = 0
    ORDER = 1
    SAMPLE = 2
    COLLATE = 3
    FORWARD = 4
    HOOK = 5
    VALIDATION = 6


class Moment(IntEnum):
    """When hooks run, for the seeds of `Use.HOOK`. Checkpoints rely on these values too."""

    BEFORE_STEP = 0
    AFTER_STEP = 1
    BETWEEN_STEPS = 2


def mix(*numbers: int) -> int:
    """A 32-bit seed, since torch's CPU generator ignores the higher bits. The constants are SplitMix64's."""
    return _seed_from(reduce(_absorb, numbers, _START))


def mix_each(first: tuple[int, ...], last: range) -> list[int]:
    """`mix(*first, number)` for each number in `last`, worked out for many at a time."""
    start = last.start - last.start % _BLOCK
    blocks = math.ceil((last.stop - start) / _BLOCK)
    return _mix_blocks(first, start, blocks)[last.start - start : last.stop - start].tolist()


@lru_cache(1)
def _mix_blocks(first: tuple[int, ...], start: int, blocks: int) -> np.ndarray:
    numbers = np.uint64(start) + np.arange(blocks * _BLOCK, dtype=np.uint64)
    return _seed_from(_absorb(reduce(_absorb, first, _START), numbers))


def _absorb(state: Any, number: Any) -> Any:
    state = (state + number + 1) * 0xBF58476D1CE4E5B9 & _MASK
    return state ^ state >> 29


def _seed_from(state: Any) -> Any:
    return (state * 0x94D049BB133111EB & _MASK) >> 32


def seed_all(seed: int, device: torch.device | None = None) -> None:
    torch.default_generator.manual_seed(seed)  # torch.manual_seed is 200 times slower
    seed_numpy(seed)
    random.seed(seed)
    if device is not None and device.type == "cuda":
        _seed_gpu(torch.cuda.default_generators[device.index], seed)


def seed_numpy(seed: int) -> None:
    np.random.seed(seed ^ 0x5BD1E995)  # it has the algorithm of the other two, and would draw related numbers


def reseed(generators: Iterable[Generator], seed: int) -> None:
    for index, generator in enumerate(generators):
        own = mix(seed, index)
        if isinstance(generator, torch.Generator):
            generator.manual_seed(own)
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(own).state
        else:
            generator.seed(own)


def _seed_gpu(generator: torch.Generator, seed: int) -> None:
    """The host waits while cuDNN makes the state of its RNNs' dropout anew. Only an exact resume is worth that."""
    (generator if torch.are_deterministic_algorithms_enabled() else rnn_dropout.sparing(generator)).manual_seed(seed)
