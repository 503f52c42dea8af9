"""Tells sharded tensors from others, without the second that importing DTensor takes."""

from typing import Any

from torch import Tensor


def is_sharded(value: Any) -> bool:
    return isinstance(value, Tensor) and hasattr(value, "device_mesh")


def own_part(tensor: Any) -> Tensor:
    """This rank's values of a tensor, which share its memory."""
    return tensor.detach().to_local() if is_sharded(tensor) else tensor
