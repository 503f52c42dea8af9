"""What has changed in an object since some moment, in a form that another process can apply to its own."""

from collections import deque
from collections.abc import Hashable, Iterator
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from launcher.core.digest import digest
from launcher.core.nested import as_plain, from_plain, map_tensors
from launcher.core.torch_internals import version_of
from launcher.errors import UserError
from launcher.job.objects.attributes import PLAIN, holders_in, members, path_of
from launcher.job.objects.generators import generators_in, set_state, state_of
from launcher.job.objects.snapshot import is_small_array

_MAX_ITEMS = 4096  # of a container, beyond which only its length is watched
_MAX_DEPTH = 4

# The holder's path, the attribute, its plain value, which of its tensors were on the CPU, whether it changed in place.
Change = tuple[str, str, Any, list[bool], bool]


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
