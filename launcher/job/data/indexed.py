"""This rank's micro-batches for each step, from a dataset with random access."""

from collections.abc import Iterator
from contextlib import ExitStack
from itertools import islice
from typing import Any

from torch.utils.data import Dataset

from launcher.config.schema import Train
from launcher.core.world import World
from launcher.errors import UserError
from launcher.job.data.batches import Batches
from launcher.job.data.feed import MicroBatch
from launcher.job.data.fingerprint import Description, describe_samples
from launcher.job.data.loading import loading
from launcher.job.data.sampler import Request, StepSampler, order_of, size_of
from launcher.job.data.settings import DatasetSettings
from launcher.job.job import Job, Progress


class IndexedFeed:
    """One set of workers loads ahead for as long as their copies of the dataset and of the job are up to date."""

    differs_by_rank = False

    def __init__(
        self, job: Job, dataset: Dataset, train: Train, world: World, settings: DatasetSettings, has_own_hooks: bool
    ) -> None:
        self._job, self._dataset, self._train, self._device = job, dataset, train, world.device
        samples = size_of(dataset, "train_data()")
        train.check_sizes(samples, world.size)
        self._sampler = StepSampler(dataset, train, world.rank, world.size, order_of(job, dataset, samples, train))
        self.steps_per_epoch = self._sampler.steps_per_epoch
        self.total_steps = self._sampler.stop_step = train.total_steps(self._sampler.samples)
        self._settings = settings
        self._has_own_hooks = has_own_hooks
        self._loader = ExitStack()
        self._batches: Iterator[Any] | None = None

    def micro_batches(self, step: int) -> Iterator[MicroBatch]:
        """Call it for one step after another, from any step on."""
        if self._has_own_hooks:
            self._check_size()
        starts_epoch, pieces = self.is_between_epochs(step), self._sampler.pieces_of(step)
        self._settings.start_step(starts_epoch)
        if starts_epoch and self._has_own_hooks and self._train.workers:
            self._batches = None  # as with a plain DataLoader, which serves what nothing can look into
        for index, piece in enumerate(pieces):
            yield MicroBatch(self._next(step, index), *piece, is_last=index + 1 == len(pieces))
        if self.is_between_epochs(step + 1):
            self._settings.end_epoch()

    def progress(self, step: int) -> Progress:
        return Progress(step, step // self.steps_per_epoch, self.total_steps, self.steps_per_epoch)

    def is_between_epochs(self, step: int) -> bool:
        return step % self.steps_per_epoch == 0

    def describe(self) -> Description:
        return describe_samples(self._dataset, self._train.workers)

    def state_dict(self) -> dict[str, Any]:
        return {"computes_shuffle": True} if self._sampler.computes_shuffle else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A run keeps the kind of shuffle that it began with."""
        self._sampler.computes_shuffle = "computes_shuffle" in state

    def close(self) -> None:
        self._loader.close()

    def _next(self, step: int, index: int) -> Any:
        if (self._train.workers and self._settings.are_workers_outdated()) or self._batches is None:
            self._batches = islice(self._start(step), index, None)
        if not self._train.workers:
            return next(self._batches)
        while (result := next(self._batches))[1]:
            self._settings.add_reads(result[1])
            self._batches = islice(self._start(step), index, None)
        return result[0]

    def _start(self, step: int) -> Iterator[Any]:
        self._loader.close()
        self._sampler.start_step = step
        batches, reads = Batches(self._dataset, self._job, self._train.seed), self._settings.reads

        def load_in_worker(request: Request) -> Any:
            step = request.position // self._train.batch_size  # a worker is ahead of the rank
            self._job.progress = self._job.progress._replace(step=step, epoch=step // self.steps_per_epoch)
            return reads.noting(batches, request)

        if not self._train.workers:
            return self._settings.loaded(self._loader.enter_context(loading(batches, self._sampler, 0, self._device)))
        reads.before_fork(passed_over="progress")
        return self._loader.enter_context(loading(load_in_worker, self._sampler, self._train.workers, self._device))

    def _check_size(self) -> None:
        if (size := size_of(self._dataset, "train_data()")) != self._sampler.samples:
            raise UserError(
                f"The training data has changed its length from {self._sampler.samples} to {size}, but the order of "
                "samples is fixed. Keep the length, and map each index to a sample in __getitem__."
            )
