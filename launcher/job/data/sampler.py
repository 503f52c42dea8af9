"""Which samples each step and rank sees."""

from collections.abc import Iterator, Sized
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from launcher.config.schema import Train
from launcher.errors import UserError
from launcher.job.data.orders import MOST_SAMPLES_LISTED, Order, listed_shuffle
from launcher.job.data.returned_loaders import loader_error
from launcher.job.data.shuffle import ComputedShuffle
from launcher.job.seeding import Use, mix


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
        raise loader_error(source)
    if not (isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")):
        raise UserError(
            f"{source} returned a {type(dataset).__name__}. "
            "Return a Dataset with __len__ and __getitem__, or an IterableDataset."
        )
    return len(dataset)
