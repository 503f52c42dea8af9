"""Makes again the parameters that a job made while it trained, so that its checkpoint fits."""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch.utils.data import Dataset, IterableDataset

from launcher.config.schema import Train
from launcher.training.data.batches import Batches
from launcher.training.data.loading import load_one
from launcher.training.data.sampler import Request
from launcher.training.job import Job, Progress
from launcher.training.model.hooks import Hooks
from launcher.training.step.precision import autocast


def growth_in(checkpoint: Mapping[str, Any]) -> list[tuple[int, str]]:
    return checkpoint.get("parameters", {}).get("growth", [])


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
    for step, place in growth_in(checkpoint):
        epoch, steps_into_epoch = divmod(step, then.steps_per_epoch or then.step + 1)
        job.progress = then._replace(step=step, epoch=epoch)
        makers: dict[str, list[Callable[[], None]]] = {
            "forward": [forward],
            "before_step": [job.before_step, partial(hooks.start_step_for_callbacks, steps_into_epoch == 0)],
            "after_step": [job.after_step, partial(hooks.end_step_for_callbacks, steps_into_epoch == 0)],
        }
        before = job.state_dict(keep_vars=True)
        for make in makers[place]:
            make()
            if _has_new_tensors(job, before):
                break  # callbacks are left alone where they can be, as they have not been started yet
    job.progress = progress


def _has_new_tensors(job: Job, before: Mapping[str, Any]) -> bool:
    now = job.state_dict(keep_vars=True)
    return now.keys() != before.keys() or any(
        value is not before[name] for name, value in now.items() if isinstance(value, torch.nn.Parameter)
    )
