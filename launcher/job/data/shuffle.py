"""A random order of more samples than a rank could list."""

import math

import numpy as np

_ROUNDS = 8


class ComputedShuffle:
    """A permutation of `range(samples)` whose slices are computed on demand, by a Feistel network.

    Stored runs depend on each number in here.
    """

    def __init__(self, samples: int, random: np.random.RandomState) -> None:
        self._samples = samples
        self._side = np.uint64(math.isqrt(samples - 1) + 1)
        self._keys = random.randint(0, 2**64, _ROUNDS, dtype=np.uint64)

    def __getitem__(self, positions: slice) -> np.ndarray:
        indices = self._permute(np.arange(*positions.indices(self._samples), dtype=np.uint64))
        while (beyond := indices >= np.uint64(self._samples)).any():  # their cycles lead back into the range
            indices[beyond] = self._permute(indices[beyond])
        return indices

    def _permute(self, values: np.ndarray) -> np.ndarray:
        """Among all the cells of a square, which are a few more than the samples."""
        row, column = np.divmod(values, self._side)
        for key in self._keys:
            row, column = column, (row + _scramble(column ^ key) % self._side) % self._side
        return row * self._side + column


def _scramble(values: np.ndarray) -> np.ndarray:
    """SplitMix64's multipliers."""
    values = values * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return values ^ values >> np.uint64(31)
