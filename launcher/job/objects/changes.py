"""What changes in a user's objects outside any state dict: to undo it, to apply it elsewhere, or to name it."""

import copy
from collections import deque
from collections.abc import Hashable, Iterator
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.utils.data import Dataset

from launcher.core.digest import digest
from launcher.core.nested import as_plain, from_plain, map_tensors
from launcher.core.torch_internals import saved_buffers, version_of
from launcher.errors import UserError
from launcher.job.holders import (
    PLAIN,
    contents,
    generators_in,
    holders_in,
    members,
    path_of,
    set_state,
    state_of,
)

MAX_ARRAY_VALUES = 2**16  # a larger one that is no parameter or buffer is data or a constant

_MAX_ITEMS = 4096  # of a container, beyond which only its length is watched
_MAX_DEPTH = 4

# The holder's path, the attribute, its plain value, which of its tensors were on the CPU, whether it changed in place.
Change = tuple[str, str, Any, list[bool], bool]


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


class Changes:
    def __init__(self, root: Any, name: str, skip: type | tuple[type, ...]) -> None:
        self._root, self._name, self._skip = root, name, skip
        self._seen: list[Any] = []  # so that no id is used again
        self._before = {key: (id(value), self._mark(value)) for key, value in self.attributes().items()}
        self._generators = {path: digest(state) for path, state in self._generator_states().items()}

    def attributes(self) -> dict[tuple[str, str], Any]:
        return {
            (path, name): value
            for path, holder in holders_in(self._root, self._skip).items()
            if not isinstance(holder, dict | list | tuple | MethodType)
            for name, value in _with_buffers(holder)
        }

    def so_far(self) -> dict[str, Any]:
        """Empty if nothing has changed. Raises a `UserError` for what cannot be saved."""
        changes: list[Change] = []
        for (path, name), value in self.attributes().items():
            identity, mark = self._before.get((path, name), (None, None))
            if identity is None or self._mark(value) != mark:
                changes.append((path, name, *self._plain(path_of(path, name), value), identity == id(value)))
        states = self._generator_states()
        if made := states.keys() - self._generators.keys():
            raise UserError(f"{self._name}.{min(made)} is a new random generator")
        drawn = {path: state for path, state in states.items() if digest(state) != self._generators[path]}
        return {"attributes": changes, "generators": drawn} if changes or drawn else {}

    def apply(self, changed: dict[str, Any], device: torch.device) -> None:
        holders = holders_in(self._root, self._skip)
        for path, name, plain, on_cpu, is_in_place in changed.get("attributes", ()):
            value = _placed(plain, on_cpu, device)
            if is_in_place:
                _overwrite(getattr(holders[path], name), value)
            else:
                setattr(holders[path], name, value)
        for path, state in changed.get("generators", {}).items():
            set_state(generators_in(holders)[path], from_plain(state))

    def _generator_states(self) -> dict[str, Any]:
        return {path: state_of(each) for path, each in generators_in(holders_in(self._root, self._skip)).items()}

    def _plain(self, path: str, value: Any) -> tuple[Any, list[bool]]:
        on_cpu: list[bool] = []

        def to_cpu(tensor: Tensor, key: object) -> Tensor:
            on_cpu.append(tensor.is_cpu)
            return tensor.detach().to("cpu", copy=True)

        return as_plain(value, (self._name, path), to_cpu), on_cpu

    def _mark(self, value: Any, depth: int = 0) -> Hashable:
        """Differs once the value does. An object is watched through its own attributes."""
        self._seen.append(value)
        if isinstance(value, PLAIN):
            return repr(value)
        if is_small_array(value):
            return value.shape, digest(value)
        if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
            return id(value), version_of(value)
        if not isinstance(value, dict | list | tuple | set | deque):
            return id(value)
        if len(value) > _MAX_ITEMS or depth == _MAX_DEPTH:
            return id(value), len(value)
        items = (*value, *value.values()) if isinstance(value, dict) else value
        return tuple(self._mark(item, depth + 1) for item in items)


def _with_buffers(holder: Any) -> Iterator[tuple[str, Any]]:
    yield from members(holder)
    if isinstance(holder, nn.Module):
        yield from holder.named_buffers(recurse=False)


def _placed(plain: Any, on_cpu: list[bool], device: torch.device) -> Any:
    stays = iter(on_cpu)
    return from_plain(map_tensors(lambda tensor, key: tensor if next(stays) else tensor.to(device), plain))


def _overwrite(old: Any, new: Any) -> None:
    """Whoever else holds `old` sees the change too."""
    if isinstance(old, Tensor):
        (old if old.shape == new.shape else old.resize_(new.shape)).copy_(new)
    elif isinstance(old, np.ndarray):
        old[...] = new
    elif isinstance(old, tuple):
        for old_item, new_item in zip(old, new, strict=True):
            _overwrite(old_item, new_item)
    elif isinstance(old, dict | set | list | deque):
        old.clear()
        old.update(new) if isinstance(old, dict | set) else old.extend(new)


class LooseNumbers:
    """They cannot be restored for the job: a flag such as `is_set_up` would then hide work that is still to do."""

    def __init__(self, job: nn.Module) -> None:
        self._job = job
        self._at_start = self._digests()

    def changed(self, reads_gpus: bool) -> dict[str, str]:
        now = self._digests(reads_gpus)
        return {path: now[path] for path, first in self._at_start.items() if now.get(path, first) != first}

    def lost(self, changed: dict[str, str]) -> list[str]:
        """Those of a checkpoint's `changed` that loading it has not brought back."""
        now = self._digests()
        return [path for path, value in changed.items() if now.get(path, value) != value]

    def _digests(self, reads_gpus: bool = True) -> dict[str, str]:
        values = {
            path_of(path, name): value
            for path, holder in holders_in(self._job, skip=Dataset).items()
            for name, value in members(holder)
            if not _is_derived(holder, name) and not path.startswith("progress")
        }
        saved = saved_buffers(self._job)
        values |= {name: buffer for name, buffer in self._job.named_buffers() if name not in saved}
        return {
            path: digest(value)
            for path, value in values.items()
            if isinstance(value, int | float | None) or is_small_array(value)
            if reads_gpus or not getattr(value, "is_cuda", False)
        }


def _is_derived(holder: Any, name: Any) -> bool:
    """What torch and torchmetrics work out again by themselves."""
    if not isinstance(holder, nn.Module):
        return False
    is_reparametrised = hasattr(holder, f"{name}_orig") or hasattr(holder, f"{name}_v")
    is_lazy = isinstance(holder, LazyModuleMixin)
    return (
        name == "training" or is_reparametrised or is_lazy or (name.startswith("_") and hasattr(holder, "metric_state"))
    )
