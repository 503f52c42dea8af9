"""Which samples each step and rank sees."""

from collections.abc import Callable, Iterator, Sized
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from launcher.config.schema import Train
from launcher.errors import UserError
from launcher.job.data.shuffle import ComputedShuffle
from launcher.job.job import Job
from launcher.job.seeding import Use, mix

# RandomState's stream is frozen, so a newer NumPy resumes with the same order.
Order = Callable[[np.random.RandomState], np.ndarray | range | ComputedShuffle]

MOST_SAMPLES_LISTED = 2**24  # in a shuffled order, at 4 bytes each on every rank. Stored runs depend on this number

_BATCHES_SORTED_TOGETHER = 50  # more would pad less, but repeat the same batches in every epoch


class Request(NamedTuple):
    position: int  # of the first sample, counted from the start of the run
    indices: list[int]


def share(total: int, rank: int, ranks: int) -> range:
    """A rank's part of `total` things. The first ranks get one more when they do not divide evenly."""
    each, extra = divmod(total, ranks)
    start = rank * each + min(rank, extra)
    return range(start, start + each + (rank < extra))


def pieces(whole: range, size: int | None) -> list[range]:
    size = size or len(whole) or 1
    return [whole[start : start + size] for start in range(0, len(whole), size)]


class Piece(NamedTuple):
    """A micro-batch's place in its step's global batch."""

    samples: range
    is_filler: bool = False  # it has no weight, and only keeps a rank in step with the others


def pieces_of_step(samples: int, train: Train, rank: int, ranks: int) -> list[Piece]:
    own = [Piece(each) for each in pieces(share(samples, rank, ranks), train.micro_batch_size)]
    most = len(pieces(share(samples, 0, ranks), train.micro_batch_size))
    fillers = (most if train.parallel == "fsdp" else 1) - len(own)
    return own + [Piece(range(min(samples, 2)), is_filler=True) for _ in range(fillers)]  # BatchNorm needs two


class StepSampler(DistributedSampler[Request]):
    """This rank's micro-batches from any step on. A step sees the same samples on any number of ranks."""

    def __init__(self, dataset: Dataset, train: Train, rank: int, ranks: int, order: Order | None = None) -> None:
        super().__init__(dataset, ranks, rank, seed=train.seed, drop_last=train.drop_last)
        self.samples, self.batch_size = size_of(dataset, "train_data()"), train.batch_size
        self.steps_per_epoch = train.steps_per_epoch(self.samples)
        self._order = order or (lambda random: listed_shuffle(self.samples, random))
        self.computes_shuffle = train.order == "shuffled" and self.samples > MOST_SAMPLES_LISTED
        last = min(self.batch_size, self.samples - (self.steps_per_epoch - 1) * self.batch_size)
        self._pieces, self._last_pieces = (pieces_of_step(size, train, rank, ranks) for size in (self.batch_size, last))
        self.start_step = 0
        self.stop_step: int | None = None

    def pieces_of(self, step: int) -> list[Piece]:
        return self._pieces if (step + 1) % self.steps_per_epoch else self._last_pieces

    def __iter__(self) -> Iterator[Request]:
        order = None
        for step in count(self.start_step) if self.stop_step is None else range(self.start_step, self.stop_step):
            epoch, batch = divmod(step, self.steps_per_epoch)
            if order is None or batch == 0:
                order = None  # frees the last epoch's list before the next is made
                random = np.random.RandomState(mix(self.seed, Use.ORDER, epoch))
                order = ComputedShuffle(self.samples, random) if self.computes_shuffle else self._order(random)
            first = batch * self.batch_size
            for samples, _ in self.pieces_of(step):
                indices = np.asarray(order[first + samples.start : first + samples.stop]).tolist()
                yield Request(step * self.batch_size + samples.start, indices)


def size_of(dataset: Any, source: str) -> int:
    if isinstance(dataset, DataLoader):
        raise UserError(
            f"{source} returned a DataLoader. Return its dataset: train.batch_size, train.workers and the job's "
            "collate(samples) take the place of the loader's arguments."
        )
    if not (isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")):
        raise UserError(
            f"{source} returned a {type(dataset).__name__}. "
            "Return a Dataset with __len__ and __getitem__, or an IterableDataset."
        )
    return len(dataset)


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
