"""Turns a request into a batch that does not depend on which process loads it."""

from typing import Any

from torch.utils.data import Dataset

from launcher.training.data.sampler import Request
from launcher.training.job import Job
from launcher.training.objects.attributes import holders_in
from launcher.training.objects.generators import generators_in, reseed, set_state, state_of
from launcher.training.seeding import Use, mix, seed_all


class Batches:
    """Each sample is seeded by its position in the run."""

    def __init__(self, dataset: Dataset, job: Job, seed: int) -> None:
        self._dataset, self._job, self._seed = dataset, job, seed
        self._draws = not getattr(dataset, "deterministic", False)
        self._own_generators = generators_in(holders_in(dataset, skip=Job)).values()
        self._collate_may_draw = type(job).collate is not Job.collate
        self._jobs_generators = generators_in(holders_in(job, skip=Dataset) if self._collate_may_draw else {}).values()

    def __call__(self, request: Request) -> Any:
        if self._draws:
            samples = [
                self._seeded(index, position) for position, index in enumerate(request.indices, request.position)
            ]
        elif fetch_all := getattr(self._dataset, "__getitems__", None):
            samples = fetch_all(request.indices)
        else:
            dataset = self._dataset
            samples = [dataset[index] for index in request.indices]
        return self.collate(samples, request.position)

    def collate(self, samples: list[Any], position: int) -> Any:
        return self._seeded_collate(samples, position) if self._collate_may_draw else self._job.collate(samples)

    def _seeded(self, index: int, position: int) -> Any:
        seed = mix(self._seed, Use.SAMPLE, position)
        seed_all(seed)
        reseed(self._own_generators, seed)
        return self._dataset[index]

    def _seeded_collate(self, samples: list[Any], position: int) -> Any:
        seed = mix(self._seed, Use.COLLATE, position)
        states = [state_of(generator) for generator in self._jobs_generators]
        seed_all(seed)
        reseed(self._jobs_generators, seed)
        batch = self._job.collate(samples)
        for generator, state in zip(self._jobs_generators, states, strict=True):
            set_state(generator, state)  # `forward` may draw from it too, and sees no worker's draws
        return batch
