"""Puts a checkpoint together from the parts that it refers to."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from launcher.core import checkpoints

WEIGHTS = ("model", "evaluated", "callbacks")
EVERYTHING = (*WEIGHTS, "optimizers")


def without_values(shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    """As `empty` of `join_parts`, it has no shard read."""
    return torch.empty(shape, dtype=dtype, device="meta")


def join_parts(
    saved: dict[str, Any],
    folder: Path,
    wanted: tuple[str, ...],
    empty: Callable[[list[int], torch.dtype], torch.Tensor] = lambda shape, dtype: torch.empty(shape, dtype=dtype),
) -> None:
    """`folder` holds the checkpoint. Sharded tensors are read into what `empty` makes: by default, whole ones."""
    if "base" in saved:
        saved["model"].update(checkpoints.load(folder / saved["base"], mapped=True))
    if "shards" in saved:
        from launcher.job.sharding.files import read_shards  # slow to import

        read_shards(saved, folder, empty, wanted)
