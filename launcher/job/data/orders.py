"""The order of an epoch's samples, which follows from the seed and the epoch alone."""

from collections.abc import Callable

import numpy as np
from torch.utils.data import Dataset

from launcher.config.schema import Train
from launcher.errors import UserError
from launcher.job.data.shuffle import ComputedShuffle
from launcher.job.job import Job

# RandomState's stream is frozen, so a newer NumPy resumes with the same order.
Order = Callable[[np.random.RandomState], np.ndarray | range | ComputedShuffle]

MOST_SAMPLES_LISTED = 2**24  # in a shuffled order. Stored runs depend on this number

_BATCHES_SORTED_TOGETHER = 50  # more would pad less, but repeat the same batches in every epoch


def order_of(job: Job, dataset: Dataset, samples: int, train: Train) -> Order:
    if train.order == "shuffled":
        return lambda random: listed_shuffle(samples, random)
    if train.order == "fixed":
        return lambda random: range(samples)
    keys = np.asarray(job.order_by(dataset))
    if keys.shape != (samples,):
        raise UserError(f"order_by() returned the shape {keys.shape}. Return one value for each of {samples} samples.")
    if train.order == "by_length":
        return lambda random: _by_length(keys, train, random)
    if train.order == "balanced":
        _, classes, counts = np.unique(keys, return_inverse=True, return_counts=True)
        keys = 1 / counts[classes]
    if keys.dtype.kind not in "biuf" or not (np.isfinite(keys).all() and keys.min() >= 0 and keys.max() > 0):
        raise UserError("train.order=weighted needs weights from order_by() that are finite, at least 0 and not all 0.")
    chances = keys.astype(np.float64) / keys.sum(dtype=np.float64)
    return lambda random: random.choice(samples, samples, p=chances)


def listed_shuffle(samples: int, random: np.random.RandomState) -> np.ndarray:
    """`random.permutation(samples)`, in half the memory."""
    order = np.arange(samples, dtype=np.uint32 if samples <= 2**32 else np.int64)
    random.shuffle(order)
    return order


def _by_length(lengths: np.ndarray, train: Train, random: np.random.RandomState) -> np.ndarray:
    """Whole batches of samples of about one length, in a random order, and then the samples that are left over."""
    order = random.permutation(len(lengths))
    whole, left_over = np.split(order, [len(order) - len(order) % train.batch_size])
    windows = np.arange(len(whole)) // (_BATCHES_SORTED_TOGETHER * train.batch_size)
    batches = whole[np.lexsort((lengths[whole], windows))].reshape(-1, train.batch_size)
    return np.concatenate((random.permutation(batches).reshape(-1), left_over))
