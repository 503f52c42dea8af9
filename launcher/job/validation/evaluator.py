"""A job's evaluator: each rank updates its own, and rank 0 computes the results of all."""

from collections.abc import Collection, Mapping
from enum import Enum
from inspect import Signature
from numbers import Number
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from launcher.core.attributes import Attributes, name_of
from launcher.core.lines import as_number
from launcher.core.owners import Holders, holders_in
from launcher.core.world import World
from launcher.errors import UserError
from launcher.job.data.loading import moved
from launcher.job.job import Job
from launcher.job.validation.bookmark import changes_in
from launcher.job.validation.torchmetrics_internals import is_metric, merge_states, never_sync

States = dict[str, dict[str, Any]]  # of each metric, by its path in the evaluator

_NOT_ITS_OWN = Job, Dataset


class Evaluator:
    def __init__(self, metric: Any, name: str, world: World) -> None:
        device = world.device
        self._metric, self._name, self._device = metric.to(device), name, device
        metric.reset()
        for part in self._parts().values():
            part.to(device).reset()  # those in a plain dict or list are not submodules
            never_sync(part)
        parts = {f"the evaluator.{path}".rstrip("."): part for path, part in ({"": metric} | self._parts()).items()}
        self._attributes = Attributes(world, lambda: parts, dict, tuple, passed_over=_NOT_ITS_OWN)

    def update(self, batch: Any, output: Any) -> None:
        self._metric.update(batch, output)

    def states(self) -> States:
        return moved({path: part.metric_state for path, part in self._parts().items()}, "cpu")

    def merge(self, others: list[States]) -> None:
        parts = self._parts()
        if unknown := sorted({path for states in others for path in states} - parts.keys()):
            raise UserError(
                f"The evaluator of {self._name!r} has made the metric {unknown[0]} on some ranks only. "
                "Make all its metrics in __init__."
            )
        for path, part in parts.items():
            never_sync(part)
            merge_states(part, moved([states[path] for states in others if path in states], self._device))

    def compute(self) -> Any:
        return self._metric.compute()

    def changes(self) -> dict[str, Any]:
        """What its updates have changed, metric states or not. Raises a `UserError` if that cannot be saved."""
        holders = set(map(id, self._holders().values()))
        for place, mark in self._attributes.marks().items():
            if id(mark.value) not in holders and _is_opaque(mark.value):
                raise UserError(f"{name_of(place)} is a {type(mark.value).__name__}, which may change unseen")
        return changes_in(self._attributes)

    def go_on_from(self, changes: dict[str, Any]) -> None:
        if changes:
            self._attributes.load(changes)

    def _parts(self) -> dict[str, Any]:
        return {path: each for path, each in self._holders().items() if is_metric(each)}

    def _holders(self) -> Holders:
        return holders_in({"": self._metric}, lambda each: not isinstance(each, _NOT_ITS_OWN))


def _is_opaque(value: Any) -> bool:
    """Whether it could change unseen, as an open file or an object of a C library can."""
    is_data = isinstance(value, torch.Tensor | np.ndarray | np.generic | Collection | Number | PurePath | Enum)
    return not (
        is_data
        or value is None
        or callable(value)
        or isinstance(value, torch.dtype | torch.device | Signature | Dataset)
    )


def flatten(results: Any, prefix: str) -> dict[str, float]:
    """Nested mappings are joined with `/`, and a result for each class is logged by its index."""
    if not isinstance(results, Mapping):
        raise UserError(
            f"The evaluator of {prefix.strip('/')} computed a {type(results).__name__}. "
            "Return a mapping of names to numbers."
        )
    flat: dict[str, float] = {}
    for key, value in results.items():
        if hasattr(value, "tolist") and hasattr(value, "reshape") and len(value.reshape(-1)) != 1:
            value = value.tolist()
        if isinstance(value, list | tuple):
            value = dict(enumerate(value))
        name = f"{prefix}{key}"
        flat |= flatten(value, f"{name}/") if isinstance(value, Mapping) else {name: as_number(name, value)}
    return flat
