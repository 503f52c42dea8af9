"""Validation in which every sample counts exactly once, on any number of ranks."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from launcher.config.schema import Config
from launcher.errors import UserError
from launcher.session.world import World
from launcher.training.data import Batches, Request, loading, pieces, share, size_of
from launcher.training.job import Job
from launcher.training.losses import total_loss
from launcher.training.precision import autocast
from launcher.training.seeding import Use, mix, seed_all
from launcher.training.tally import Sums, Tally, as_number, combine, means
from launcher.training.transfer import map_tensors

if TYPE_CHECKING:
    from torchmetrics import Metric

STOP_CHECK_SECONDS = 0.2


class _Part(NamedTuple):
    """One rank's work on one dataset."""

    sums: Sums
    states: list[dict[str, Any]]
    is_whole: bool


class Validator:
    def __init__(self, job: Job, config: Config, world: World, beat: Callable[[], None]) -> None:
        self.job, self.config, self.world, self.beat = job, config, world, beat
        self.datasets = job.val_data()
        if not isinstance(self.datasets, Mapping):
            raise UserError("val_data() must map names to datasets. Return {'name': dataset}.")
        self.sizes = {name: size_of(dataset, f"val_data()[{name!r}]") for name, dataset in self.datasets.items()}
        for name in (name for name, size in self.sizes.items() if size == 0):
            raise UserError(f"The validation set {name!r} is empty. Give it samples, or leave it out.")
        self.previews: dict[str, Any] = {}
        self._seed = mix(config.train.seed, Use.VALIDATION)

    def __call__(self, should_stop: Callable[[], bool]) -> dict[str, float] | None:
        """The results, alike on all ranks, or None if a rank was told to stop."""
        results: dict[str, float] = {}
        modes = [(module, module.training) for module in self.job.modules()]
        self.job.eval()
        try:
            with torch.no_grad():
                self.world.copy_from_first(self.job.buffers())  # BatchNorm's statistics differ between ranks
                for name in self.datasets:
                    evaluator = self.job.evaluator(name)
                    parts = self.world.gather_on_first(self._own_part(name, evaluator, should_stop))
                    summary = self.world.from_first(lambda: self._summary(name, evaluator, parts))  # noqa: B023
                    if summary is None:
                        return None
                    results |= summary
        finally:
            for module, training in modes:  # not job.train(), which would thaw what the job has frozen
                module.training = training
        return results

    def _own_part(self, name: str, evaluator: Metric | None, should_stop: Callable[[], bool]) -> _Part:
        """The shards are not padded, so ranks differ in their number of batches: no collectives in here."""
        train, world = self.config.train, self.world
        size = self.config.validation.batch_size or train.micro_batch_size or math.ceil(train.batch_size / world.size)
        requests = [
            Request(piece.start, list(piece)) for piece in pieces(share(self.sizes[name], world.rank, world.size), size)
        ]
        if evaluator is not None:
            evaluator.to(world.device).reset()
        tally, next_check = Tally(), 0.0
        source = Batches(self.datasets[name], self.job, self._seed)
        with loading(source, requests, min(train.workers, len(requests) // 2), world.device) as batches:
            for request, batch in zip(requests, batches, strict=False):
                if should_stop() or time.monotonic() > next_check:
                    next_check = time.monotonic() + STOP_CHECK_SECONDS
                    if world.any_has_raised("stop", should_stop()):
                        return _Part({}, [], False)
                seed_all(mix(self._seed, Use.FORWARD, request.position), world.device)
                with autocast(train, world.device):
                    output = self.job(batch)
                loss = total_loss(output)
                tally.add(
                    {**output.losses, **output.metrics, **({} if loss is None else {"loss": loss})},
                    len(request.indices),
                )
                if evaluator is not None:
                    evaluator.update(batch, output)
                if request.position == 0:
                    self.previews |= {
                        f"val/{name}/{key}": image for key, image in self.job.preview(batch, output).items()
                    }
                self.beat()
        states = [metric.metric_state for metric in _metrics_in(evaluator)] if requests and not world.is_first else []
        return _Part(tally.take(), map_tensors(torch.Tensor.cpu, states), True)

    def _summary(self, name: str, evaluator: Metric | None, parts: list[_Part]) -> dict[str, float] | None:
        if not all(part.is_whole for part in parts):
            return None
        results = means(combine(part.sums for part in parts), f"val/{name}/")
        if evaluator is None:
            return results
        others = map_tensors(
            lambda tensor: tensor.to(self.world.device), [part.states for part in parts if part.states]
        )
        for index, metric in enumerate(_metrics_in(evaluator)):
            _merge(metric, [states[index] for states in others])
        computed = evaluator.compute()
        if not isinstance(computed, Mapping):
            raise UserError(
                f"The evaluator of {name!r} computed a {type(computed).__name__}. Return a mapping of names to numbers."
            )
        return results | flatten(computed, f"val/{name}/")


def _metrics_in(evaluator: Metric | None) -> list[Any]:
    """The evaluator and the metrics that it holds. torchmetrics takes a second to import, so only a job does."""
    return [] if evaluator is None else [module for module in evaluator.modules() if hasattr(module, "_reductions")]


def _merge(metric: Any, others: list[dict[str, Any]]) -> None:
    """As torchmetrics' own sync does, but that needs every rank to have seen a sample."""
    metric.sync_on_compute = metric._to_sync = False
    for name, reduce in metric._reductions.items() if others else ():
        values = [getattr(metric, name), *(state[name] for state in others)]
        joined = [item for value in values for item in value] if isinstance(values[0], list) else None
        if joined is not None:
            setattr(metric, name, joined)
        elif getattr(reduce, "__name__", None) == "dim_zero_cat":
            setattr(metric, name, reduce(values))
        else:
            setattr(metric, name, reduce(torch.stack(values)) if reduce else torch.stack(values))


def flatten(results: Mapping[Any, Any], prefix: str) -> dict[str, float]:
    flat: dict[str, float] = {}
    for key, value in results.items():
        name = f"{prefix}{key}"
        flat |= flatten(value, f"{name}/") if isinstance(value, Mapping) else {name: as_number(name, value)}
    return flat
