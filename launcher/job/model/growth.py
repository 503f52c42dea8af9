"""Makes again the parameters that a job made while it trained, so that its checkpoint fits."""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch.utils.data import Dataset, IterableDataset

from launcher.config.schema import Train
from launcher.core.torch_internals import is_sharded
from launcher.errors import UserError
from launcher.job.data.batches import Batches
from launcher.job.data.loading import load_one
from launcher.job.data.sampler import Request
from launcher.job.job import Job, Progress
from launcher.job.model.hooks import Hooks, end_step, start_step
from launcher.job.step.precision import autocast

log = logging.getLogger(__name__)


def growth_in(checkpoint: Mapping[str, Any]) -> list[tuple[int, str]]:
    return checkpoint["parameters"]["growth"]


def regrow(
    job: Job,
    hooks: Hooks,
    checkpoint: Mapping[str, Any],
    train_data: Callable[[], Dataset],
    train: Train,
    device: torch.device,
) -> None:
    """Runs the code that made them once more, with the progress of that time. The checkpoint then sets their values."""

    def forward() -> None:
        dataset, size = train_data(), min(2, train.batch_size)
        batches = Batches(dataset, job, train.seed)
        if isinstance(dataset, IterableDataset):
            batch = load_one(lambda size: batches.collate(list(islice(dataset, size)), 0), size, 1, device)
        else:
            batch = load_one(batches, Request(0, list(range(size))), train.workers, device)
        with autocast(train, device):
            job(batch)

    progress, then = job.progress, Progress(*checkpoint["progress"])
    callbacks, results = hooks.users_callbacks, checkpoint["loop"]["results"]
    errors: list[Exception] = []
    for step, place in growth_in(checkpoint):
        epoch, steps_into_epoch = divmod(step, then.steps_per_epoch or then.step + 1)
        job.progress = then._replace(step=step, epoch=epoch)
        is_between = steps_into_epoch == 0
        makers: dict[str, list[Callable[[], None]]] = {
            "forward": [forward],
            "before_step": [job.before_step, *(partial(start_step, [each], is_between) for each in callbacks)],
            "after_step": [job.after_step, *(partial(end_step, [each], is_between) for each in callbacks)],
            "validation": [partial(each.on_validation_end, results) for each in callbacks],
        }
        errors += _run_until_grown(job, makers[place])
        if not any(map(is_sharded, job.parameters())):
            job.to(device)
    if errors and job.state_dict().keys() != checkpoint["model"].keys():
        raise UserError(
            "The job made parameters while it trained. To resume, that code runs again, with no gradients and no "
            f"earlier step, and it has raised {errors[0]!r}. Let it make them before that."
        ) from errors[0]
    if growth_in(checkpoint):
        _resize(job, checkpoint["model"])
        hooks.logged.clear()
        for callback in callbacks:
            callback._finish = False
    job.progress = progress


def _run_until_grown(job: Job, makers: list[Callable[[], None]]) -> list[Exception]:
    """Returns what they have raised. Out of their time, they may lack gradients or an earlier hook's work."""
    before, errors = job.state_dict(keep_vars=True), []
    for make in makers:
        try:
            make()
        except Exception as error:
            log.warning("Run again to make the job's parameters, step %d has raised %r.", job.progress.step, error)
            errors.append(error)
        if _has_new_tensors(job, before):
            break
    return errors


def _resize(job: Job, saved: Mapping[str, Any]) -> None:
    """A size may have followed from the weights or gradients of its time, as when points are split or pruned."""
    for name, value in job.state_dict(keep_vars=True).items():
        is_sized = isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value)
        if is_sized and name in saved and value.shape != saved[name].shape:
            value.data = value.new_empty(saved[name].shape)


def _has_new_tensors(job: Job, before: Mapping[str, Any]) -> bool:
    now = job.state_dict(keep_vars=True)
    return now.keys() != before.keys() or any(
        value is not before[name] for name, value in now.items() if isinstance(value, torch.nn.Parameter)
    )
