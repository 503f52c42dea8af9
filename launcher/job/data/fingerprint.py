"""Tells whether the data at hand is the data that a run was trained on."""

from typing import Any

import torch
from torch.utils.data import Dataset

from launcher.config.section import dotted, paths_in
from launcher.core.digest import digest_of_numbers
from launcher.errors import UserError
from launcher.job.data.loading import load_one
from launcher.job.data.sampler import size_of
from launcher.job.job import Job
from launcher.job.objects.attributes import generators_in, holders_in
from launcher.job.seeding import seed_all

Description = dict[str, Any]


def describe_data(job: Job, dataset: Dataset, workers: int) -> Description:
    """What a checkpoint notes of the training data."""
    size = size_of(dataset, "train_data()")

    def digest_of(indices: list[int]) -> str:
        samples = []
        for index in indices:
            seed_all(index)
            samples.append(dataset[index])
        return digest_of_numbers(samples)  # text often holds the path itself

    sample_digest = load_one(digest_of, sorted({0, size // 2, size - 1}), workers, torch.device("cpu"))
    repeats = not generators_in(holders_in(dataset, skip=Job))
    return {"samples": size, "digest": sample_digest, "repeats": repeats, **describe_paths(job)}


def describe_paths(job: Job) -> Description:
    paths = {dotted(key): path for key, path in paths_in(job.params).items()}
    return {
        "paths": {key: str(path) for key, path in paths.items()},
        "files": {key: [path.stat().st_size, path.stat().st_mtime] for key, path in paths.items() if path.is_file()},
    }


def compare_data(now: Description, before: Description) -> str | None:
    """Raises if this is certainly other data. Returns a remark if it may be.

    Other samples at the same paths are no proof: on another processor, their last bits may differ.
    """
    moved = [key for key in now["paths"] | before["paths"] if now["paths"].get(key) != before["paths"].get(key)]
    has_other_samples = now["repeats"] and now["digest"] != before["digest"]
    if now["samples"] != before["samples"] or (moved and has_other_samples):
        is_as_long = now["samples"] == before["samples"]
        raise UserError(
            f"{_params(moved) or 'train_data()'}: this is not the data that the run started with: it has "
            + ("other samples" if is_as_long else f"{now['samples']} samples, not {before['samples']}")
            + ". Resume with the same data, or submit a new run with train.init_from=RUN."
        )
    files = before.get("files", {})
    if rewritten := [key for key in files if key not in moved and now["files"].get(key) != files[key]]:
        return f"The file of {_params(rewritten)} has changed since the last attempt, so the data may be different."
    if has_other_samples:
        return (
            "train_data() gives other samples than in the last attempt. "
            "The data has changed, or this processor rounds differently."
        )
    return None


def _params(keys: list[str]) -> str:
    return " and ".join(f"params.{key}" for key in keys)
