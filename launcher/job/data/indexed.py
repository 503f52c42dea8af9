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
from launcher.job.data.reads import JobAtFork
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
        are_outdated = self._train.workers > 0 and self._workers_are_outdated(step)
        if self._batches is None or are_outdated:
            self._batches = self._start(step)
        pieces = self._sampler.pieces_of(step)
        for number, piece in enumerate(pieces, 1):
            batch = next(self._batches)
            if self._train.workers:
                batch, reads = batch
                if self._job_at_fork.has_changed(reads):
                    self._batches = self._start(step)
                    batch, _ = next(islice(self._batches, number - 1, None))
            yield MicroBatch(batch, *piece, is_last=number == len(pieces))

    def progress(self, step: int) -> Progress:
        return Progress(step, step // self.steps_per_epoch, self.total_steps, self.steps_per_epoch)

    def is_between_epochs(self, step: int) -> bool:
        return step % self.steps_per_epoch == 0

    def describe(self) -> Description:
        return describe_samples(self._dataset, self._train.workers)

    def state_dict(self) -> dict[str, Any]:
        return {"computes_shuffle": True} if self._sampler.computes_shuffle else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._sampler.computes_shuffle = (
            "computes_shuffle" in state
        )  # a run keeps the kind of shuffle that it began with

    def close(self) -> None:
        self._loader.close()

    def _workers_are_outdated(self, step: int) -> bool:
        # A hook may have changed an array in place, unseen. A plain DataLoader starts new workers each epoch too.
        may_be = self._has_own_hooks and self.is_between_epochs(step)
        return may_be | self._settings.have_changed()

    def _start(self, step: int) -> Iterator[Any]:
        self._loader.close()
        self._sampler.start_step = step
        batches = Batches(self._dataset, self._job, self._train.seed)

        def load_in_worker(request: Request) -> Any:
            step = request.position // self._train.batch_size  # a worker is ahead of the rank
            self._job.progress = self._job.progress._replace(step=step, epoch=step // self.steps_per_epoch)
            return self._job_at_fork.noting_reads(batches, request)

        if self._train.workers:
            self._job_at_fork = JobAtFork(self._job, passed_over="progress")
        load = load_in_worker if self._train.workers else batches
        return self._loader.enter_context(loading(load, self._sampler, self._train.workers, self._device))

    def _check_size(self) -> None:
        if (size := size_of(self._dataset, "train_data()")) != self._sampler.samples:
            raise UserError(
                f"The training data has changed its length from {self._sampler.samples} to {size}, but the order of "
                "samples is fixed. Keep the length, and map each index to a sample in __getitem__."
            )
