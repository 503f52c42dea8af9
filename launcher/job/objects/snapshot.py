"""Puts a job's Python attributes back as they were."""

import copy
from collections import deque
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from launcher.core.digest import digest
from launcher.core.torch_internals import saved_buffers
from launcher.job.objects.attributes import contents, holders_in
from launcher.job.objects.generators import generators_in, set_state, state_of

MAX_ARRAY_VALUES = 2**16  # a larger one that is no parameter or buffer is data or a constant


def is_small_array(value: Any) -> bool:
    if isinstance(value, Tensor):
        is_dense = value.layout is torch.strided and not value.is_nested and not nn.parameter.is_lazy(value)
        return is_dense and not isinstance(value, nn.Parameter) and value.numel() <= MAX_ARRAY_VALUES
    return isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and value.size <= MAX_ARRAY_VALUES


class Snapshot:
    """Restores in place, so that whoever else holds one of the objects sees the old state too."""

    def __init__(self, job: nn.Module) -> None:
        holders = holders_in(job, skip=Dataset)
        self._generators = [(generator, state_of(generator)) for generator in generators_in(holders).values()]
        mutable: list[Any] = [
            holder if isinstance(holder, list | tuple) else contents(holder) for holder in holders.values()
        ]
        mutable += [value for holder in holders.values() for value in contents(holder).values()]
        self._containers = [(each, copy.copy(each)) for each in mutable if isinstance(each, dict | list | set | deque)]
        saved = saved_buffers(job)
        unsaved = [buffer for name, buffer in job.named_buffers() if name not in saved]
        self._arrays: list[tuple[Any, Any]] = [
            (each, each.detach().clone() if isinstance(each, Tensor) else each.copy())
            for each in (*filter(is_small_array, mutable), *unsaved)
        ]

    def restore(self) -> None:
        for generator, state in self._generators:
            set_state(generator, state)
        for array, before in self._arrays:
            if digest(array) != digest(before):  # an unchanged one may be read-only
                with torch.no_grad():
                    array[...] = before
        for container, before in self._containers:
            if _identities(container) == _identities(before):
                continue
            container.clear()
            if isinstance(container, dict | set):
                container.update(before)
            else:
                container.extend(before)


def _identities(container: Any) -> list[int]:
    return list(map(id, container.values() if isinstance(container, dict) else container))
