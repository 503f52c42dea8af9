"""Loads a checkpoint by mapping its file, so that the ranks on a node share its pages."""

import weakref
from pathlib import Path
from typing import Any

import torch

from launcher.core import checkpoints
from launcher.core.nested import tensors_in


class MappedCheckpoints:
    """Remembers the tensors that it has mapped, since restoring keeps some, such as an optimizer's on the CPU."""

    def __init__(self) -> None:
        self._tensors: list[weakref.ref[torch.Tensor]] = []

    def load(self, path: Path) -> dict[str, Any]:
        state = checkpoints.load_plain(path, mapped=True)
        tensors = tensors_in(state).values()
        self._tensors += [weakref.ref(tensor) for tensor in tensors if tensor.layout == torch.strided]
        return state

    def release(self) -> None:
        """Gives the tensors that were kept memory of their own. Or the file would take up the disk once pruned."""
        while self._tensors:
            if (tensor := self._tensors.pop()()) is not None and tensor.is_cpu:
                _move_to_own_memory(tensor)


def _move_to_own_memory(tensor: torch.Tensor) -> None:
    mapped, place = weakref.ref(tensor.untyped_storage()), (tensor.storage_offset(), tensor.shape, tensor.stride())
    tensor.data = tensor.detach().clone()
    if (shared := mapped()) is not None:  # it has a view, which must go on seeing the same numbers
        tensor.data = tensor.new_empty(0).set_(shared, *place)
