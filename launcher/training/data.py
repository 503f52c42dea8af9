"""Which samples each step and rank sees, and how they are loaded."""

import gc
import multiprocessing
import os
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

from launcher.errors import UserError
from launcher.session.signals import ignore_stop_signals, starting_deaf_workers
from launcher.training.job import Job
from launcher.training.seeding import Use, mix, seed_all
from launcher.training.transfer import on_device, pinned

# A forked worker that collected the parent's garbage could free a CUDA tensor, which aborts it.
os.register_at_fork(after_in_child=gc.freeze)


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


class Batches(Dataset):
    """Loads and collates a request, with each sample seeded by its position and not by who loads it."""

    def __init__(self, dataset: Dataset, job: Job, seed: int) -> None:
        self.dataset, self.collate, self.seed = dataset, job.collate, seed
        self.collate_may_draw = type(job).collate is not Job.collate
        self.draws = not getattr(dataset, "deterministic", False)

    def __getitem__(self, request: Request) -> Any:
        try:
            if self.draws:
                samples = [
                    self._seeded(index, position) for position, index in enumerate(request.indices, request.position)
                ]
            elif fetch_all := getattr(self.dataset, "__getitems__", None):
                samples = fetch_all(request.indices)
            else:
                dataset = self.dataset
                samples = [dataset[index] for index in request.indices]
            if self.collate_may_draw:
                seed_all(mix(self.seed, Use.COLLATE, request.position))
            return self.collate(samples)
        except UserError as error:
            return error  # raised by the rank; a worker would bury it in a traceback

    def _seeded(self, index: int, position: int) -> Any:
        seed_all(mix(self.seed, Use.SAMPLE, position))
        return self.dataset[index]


@contextmanager
def loading(
    batches: Batches, requests: Iterable[Request], workers: int, device: torch.device
) -> Iterator[Iterator[Any]]:
    """The batches, on the device. One set of workers serves all epochs."""
    if workers == 0:
        pin = pinned if device.type == "cuda" else lambda batch: batch
        yield on_device(_raising(pin(batches[request]) for request in requests), device)
        return
    loader = DataLoader(
        batches,
        batch_size=None,
        sampler=requests,
        collate_fn=_Pinnable,
        num_workers=workers,
        worker_init_fn=lambda worker: ignore_stop_signals(),
        multiprocessing_context="fork",  # jobs and datasets need not be picklable
        pin_memory=device.type == "cuda",
        generator=torch.Generator(),  # or starting it would draw from the global one
    )
    others = set(multiprocessing.active_children())
    with starting_deaf_workers():
        iterator = iter(loader)
    own = set(multiprocessing.active_children()) - others
    try:
        yield on_device(_raising(item.batch for item in iterator), device)
    finally:
        _end_workers(iterator, own)


def _end_workers(iterator: Any, workers: set[Any]) -> None:
    """torch waits five seconds for each busy worker and then sends TERM, to which ours are deaf."""
    for worker in workers:
        worker.join = lambda timeout=None, join=worker.join: join(0.05)
        worker.terminate = worker.kill
    iterator._shutdown_workers()


class _Pinnable:
    """The loader's own pinning would pass over dataclasses."""

    def __init__(self, batch: Any) -> None:
        self.batch = batch

    def pin_memory(self) -> "_Pinnable":
        return _Pinnable(pinned(self.batch))


def _raising(batches: Iterable[Any]) -> Iterator[Any]:
    for batch in batches:
        if isinstance(batch, UserError):
            raise batch
        yield batch


def size_of(dataset: Any, source: str) -> int:
    if isinstance(dataset, IterableDataset | DataLoader) or not (
        isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")
    ):
        raise UserError(
            f"{source} returned a {type(dataset).__name__}. Return a Dataset with __len__ and __getitem__: "
            "exact resume needs random access."
        )
    return len(dataset)
