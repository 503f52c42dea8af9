"""Random numbers come from a position in the run, so that no generator's state has to be saved."""

import random
from enum import IntEnum

import numpy as np
import torch

_MASK = 2**64 - 1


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
    state = 0x9E3779B97F4A7C15
    for number in numbers:
        state = (state + number + 1) * 0xBF58476D1CE4E5B9 & _MASK
        state ^= state >> 29
    return (state * 0x94D049BB133111EB & _MASK) >> 32


def seed_all(seed: int, device: torch.device | None = None) -> None:
    torch.default_generator.manual_seed(seed)  # torch.manual_seed is 200 times slower
    # All three are the same algorithm, and would draw related numbers from one seed.
    np.random.seed(seed ^ 0x5BD1E995)
    random.seed(seed)
    if device is not None and device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
