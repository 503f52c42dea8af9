"""A job's evaluator: each rank updates its own, and rank 0 computes the results of all."""

from collections.abc import Collection, Mapping
from enum import Enum
from inspect import Signature
from numbers import Number
from pathlib import PurePath
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset

from launcher.errors import UserError
from launcher.session.plain_state import check_plain
from launcher.training.data.transfer import moved
from launcher.training.job import Job
from launcher.training.objects.attributes import holders_in, members
from launcher.training.objects.digest import digest
from launcher.training.tally import as_number
from launcher.training.validation.torchmetrics_internals import is_metric, merge_states, never_sync

States = dict[str, dict[str, Any]]  # of each metric, by its path in the evaluator


class Evaluator:
    def __init__(self, metric: Any, name: str, device: torch.device) -> None:
        self._metric, self._name, self._device = metric.to(device), name, device
        metric.reset()
        for part in self._parts().values():
            part.to(device).reset()  # those in a plain dict or list are not submodules
            never_sync(part)
        self._at_start = self._digests()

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

    def changes(self) -> States:
        """The attributes that its updates have changed, metric states or not. Raises if those cannot be saved."""
        changed: States = {}
        attributes = self._attributes()
        for (path, name), now in self._digests().items():
            value = attributes[path, name]
            if now != self._at_start.get((path, name)) or _is_opaque(value):
                check_plain(value, ("the evaluator", *filter(None, (path, name))))
                changed.setdefault(path, {})[name] = value
        return moved(changed, "cpu")

    def go_on_from(self, changes: States) -> None:
        holders = holders_in(self._metric, skip=Job)
        for path, values in changes.items():
            for name, value in moved(values, self._device).items():
                setattr(holders[path], name, value)

    def has_job(self) -> bool:
        holders = holders_in(self._metric, skip=Job).values()
        return any(isinstance(value, Job) for holder in holders for _, value in members(holder))

    def _attributes(self) -> dict[tuple[str, str], Any]:
        """Of each object in it. An object that it has had from the start stands for nothing but its own."""
        holders = holders_in(self._metric, skip=Job)
        objects = {
            path: each for path, each in holders.items() if not isinstance(each, dict | list | tuple | MethodType)
        }
        inner = set(map(id, objects.values()))
        return {
            (path, name): type(value) if id(value) in inner or isinstance(value, Job | Dataset) else value
            for path, each in objects.items()
            for name, value in (*members(each), *(each.named_buffers("", False) if isinstance(each, nn.Module) else ()))
        }

    def _digests(self) -> dict[tuple[str, str], str]:
        return {key: digest(value) for key, value in self._attributes().items()}

    def _parts(self) -> dict[str, Any]:
        return {path: each for path, each in holders_in(self._metric, skip=Job).items() if is_metric(each)}


def _is_opaque(value: Any) -> bool:
    """Whether it could change unseen, as an open file or an object of a C library can."""
    is_data = isinstance(value, torch.Tensor | np.ndarray | np.generic | Collection | Number | PurePath | Enum)
    return not (
        is_data or value is None or callable(value) or isinstance(value, torch.dtype | torch.device | Signature)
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
