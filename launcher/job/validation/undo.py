"""Takes back what a validation that does not count has done to the job, its callbacks and their globals."""

import copy
from collections import deque
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from launcher.core.digest import digest
from launcher.core.owners import Namespace, contents, generators_in, holders_in, path_of, put
from launcher.core.plain_values import digest_of
from launcher.core.random_state import set_state, state_of
from launcher.core.torch_internals import saved_buffers
from launcher.job.model.model import Model

MAX_COPIED_VALUES = 2**16  # of an array


class Undo:
    """Restores in place, so that whoever else holds one of the objects sees the old state too."""

    def __init__(self, model: Model) -> None:
        job, self._not_to_save = model.job, model.settings.not_to_save
        roots = {"job": job, "callbacks": model.hooks.users_callbacks}
        holders = holders_in(roots, lambda each: not isinstance(each, Dataset)) | model.settings.in_globals()
        self._generators = [(generator, state_of(generator)) for generator in generators_in(holders).values()]
        self._globals = {
            path: (each, dict(vars(each))) for path, each in holders.items() if isinstance(each, Namespace)
        }
        found = ((path, *item) for path, holder in holders.items() for item in contents(holder).items())
        values = {path_of(path, name): value for path, name, value in found if not str(name).startswith("__")}
        objects = holders.keys() - self._globals.keys()
        own = {path: holders[path] if isinstance(holders[path], list) else contents(holders[path]) for path in objects}
        self._containers = {
            path: (each, copy.copy(each))
            for path, each in (values | own).items()
            if isinstance(each, dict | list | set | deque)
        }
        arrays = {path: each for path, each in values.items() if _is_array(each)}
        self._large = {path: each for path, each in arrays.items() if np.prod(each.shape) > MAX_COPIED_VALUES}
        saved = saved_buffers(job)
        copied = {path: each for path, each in arrays.items() if path not in self._large}
        copied |= {f"job.{name}": buffer for name, buffer in job.named_buffers() if name not in saved}
        self._arrays = {
            path: (each, each.detach().clone() if isinstance(each, Tensor) else each.copy())
            for path, each in copied.items()
        }

    def digests_of_large_arrays(self) -> dict[str, str | None]:
        """Those have no copy, since they may be the data."""
        return {path: digest_of(array) for path, array in self._without_caches(self._large).items()}

    def restore(self) -> None:
        for generator, state in self._generators:
            set_state(generator, state)
        for array, before in self._without_caches(self._arrays).values():
            if digest(array) != digest(before):  # an unchanged one may be read-only
                with torch.no_grad():
                    array[...] = before
        for path, (namespace, variables) in self._globals.items():
            for name, value in variables.items():
                if vars(namespace).get(name) is not value and path_of(path, name) not in self._not_to_save:
                    put(namespace, name, value)
        for container, before in self._without_caches(self._containers).values():
            if _identities(container) != _identities(before):
                container.clear()
                container.update(before) if isinstance(container, dict | set) else container.extend(before)

    def _without_caches(self, by_path: dict[str, Any]) -> dict[str, Any]:
        return {path: each for path, each in by_path.items() if path not in self._not_to_save}


def _is_array(value: Any) -> bool:
    if isinstance(value, Tensor):
        return type(value) is Tensor and value.layout is torch.strided and not value.is_nested
    return isinstance(value, np.ndarray) and value.dtype.kind in "biuf"


def _identities(container: Any) -> list[int]:
    return list(map(id, container.values() if isinstance(container, dict) else container))
