"""Tells whether data at a new path is the data that a run was trained on."""

import dataclasses
import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from launcher.config.section import dotted, paths_in
from launcher.errors import UserError
from launcher.training.data import size_of
from launcher.training.job import Job
from launcher.training.seeding import seed_all


def describe_data(job: Job, dataset: Dataset, before: dict[str, Any] | None) -> dict[str, Any]:
    """What a checkpoint notes of the training data. Raises if that is not the data which `before` describes."""
    size = size_of(dataset, "train_data()")
    paths = {dotted(key): str(path) for key, path in paths_in(job.params).items()}
    old = before["paths"] if before else paths
    moved = [f"params.{key}" for key in paths | old if paths.get(key) != old.get(key)]
    # Samples are compared only after a move: on another processor, their last bits may differ.
    digest = before["digest"] if before and not moved else _digest(dataset, size)
    if before and (before["samples"], before["digest"]) != (size, digest):
        how = "other samples" if before["samples"] == size else f"{size} samples, not {before['samples']}"
        raise UserError(
            f"{' and '.join(moved) or 'train_data()'}: this is not the data that the run started with: it has {how}. "
            "Resume with the same data, or submit a new run with train.init_from=RUN."
        )
    return {"samples": size, "digest": digest, "paths": paths}


def _digest(dataset: Dataset, size: int) -> str:
    """A digest of the numbers in three samples. Text is left out, as it often holds the path itself."""
    digest = hashlib.sha256()

    def feed(value: Any) -> None:
        if isinstance(value, torch.Tensor):
            digest.update(value.detach().to_dense().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes())
        elif isinstance(value, np.ndarray | np.number) and value.dtype.kind in "biufc":
            digest.update(value.tobytes())
        elif isinstance(value, int | float):
            digest.update(repr(value).encode())
        elif isinstance(value, Mapping | list | tuple):
            for item in value.values() if isinstance(value, Mapping) else value:
                feed(item)
        elif dataclasses.is_dataclass(value):
            feed([getattr(value, field.name) for field in dataclasses.fields(value)])

    for index in sorted({0, size // 2, size - 1}):
        seed_all(index)
        feed(dataset[index])
    return digest.hexdigest()
