"""Takes back what a validation that does not count has done to the attributes of a job and its callbacks."""

import copy
from collections import deque
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from launcher.core.digest import digest
from launcher.core.plain_values import digest_of
from launcher.core.random_state import set_state, state_of
from launcher.core.torch_internals import saved_buffers
from launcher.job.callbacks import Callback
from launcher.job.holders import contents, generators_in, holders_in, path_of

MAX_COPIED_VALUES = 2**16  # of an array


class Undo:
    """Restores in place, so that whoever else holds one of the objects sees the old state too."""

    def __init__(self, job: nn.Module, callbacks: list[Callback]) -> None:
        holders = holders_in(SimpleNamespace(job=job, callbacks=callbacks), skip=Dataset)
        self._generators = [(generator, state_of(generator)) for generator in generators_in(holders).values()]
        values = {
            path_of(path, name): value for path, holder in holders.items() for name, value in contents(holder).items()
        }
        own = (holder if isinstance(holder, list | tuple) else contents(holder) for holder in holders.values())
        self._containers = [
            (each, copy.copy(each)) for each in (*own, *values.values()) if isinstance(each, dict | list | set | deque)
        ]
        arrays = {path: each for path, each in values.items() if _is_array(each)}
        self._large = {path: each for path, each in arrays.items() if np.prod(each.shape) > MAX_COPIED_VALUES}
        saved = saved_buffers(job)
        copied = [each for path, each in arrays.items() if path not in self._large]
        copied += [buffer for name, buffer in job.named_buffers() if name not in saved]
        self._arrays = [(each, each.detach().clone() if isinstance(each, Tensor) else each.copy()) for each in copied]

    def digests_of_large_arrays(self) -> dict[str, str | None]:
        """Those have no copy, since they may be the data."""
        return {path: digest_of(array) for path, array in self._large.items()}

    def restore(self) -> None:
        for generator, state in self._generators:
            set_state(generator, state)
        for array, before in self._arrays:
            if digest(array) != digest(before):  # an unchanged one may be read-only
                with torch.no_grad():
                    array[...] = before
        for container, before in self._containers:
            if _identities(container) != _identities(before):
                container.clear()
                container.update(before) if isinstance(container, dict | set) else container.extend(before)


def _is_array(value: Any) -> bool:
    if isinstance(value, Tensor):
        return type(value) is Tensor and value.layout is torch.strided and not value.is_nested
    return isinstance(value, np.ndarray) and value.dtype.kind in "biuf"


def _identities(container: Any) -> list[int]:
    return list(map(id, container.values() if isinstance(container, dict) else container))
