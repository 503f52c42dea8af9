"""Which samples each step and rank sees."""

from collections.abc import Iterator, Sized
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

from launcher.errors import UserError
from launcher.training.seeding import Use, mix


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


class StepSampler(DistributedSampler[Request]):
    """This rank's micro-batches from any step on. A step sees the same samples on any number of ranks."""

    def __init__(
        self, dataset: Dataset, batch_size: int, micro_batch_size: int | None, seed: int, rank: int, ranks: int
    ) -> None:
        super().__init__(dataset, ranks, rank, seed=seed, drop_last=True)
        self.samples, self.batch_size = size_of(dataset, "train_data()"), batch_size
        self.steps_per_epoch = self.samples // batch_size
        self.micro_batches = pieces(share(batch_size, rank, ranks), micro_batch_size)
        self.start_step = 0
        self.stop_step: int | None = None

    def __iter__(self) -> Iterator[Request]:
        order = None
        for step in count(self.start_step) if self.stop_step is None else range(self.start_step, self.stop_step):
            epoch, batch = divmod(step, self.steps_per_epoch)
            if order is None or batch == 0:
                # RandomState's stream is frozen, so a newer NumPy resumes with the same order.
                order = np.random.RandomState(mix(self.seed, Use.ORDER, epoch)).permutation(self.samples)
            first = batch * self.batch_size
            for piece in self.micro_batches:
                yield Request(
                    step * self.batch_size + piece.start, order[first + piece.start : first + piece.stop].tolist()
                )


def size_of(dataset: Any, source: str) -> int:
    if isinstance(dataset, DataLoader):
        raise UserError(
            f"{source} returned a DataLoader. Return its dataset: train.batch_size, train.workers and the job's "
            "collate(samples) take the place of the loader's arguments."
        )
    if isinstance(dataset, IterableDataset) or not (isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")):
        raise UserError(
            f"{source} returned a {type(dataset).__name__}. Return a Dataset with __len__ and __getitem__: "
            "exact resume needs random access."
        )
    return len(dataset)
