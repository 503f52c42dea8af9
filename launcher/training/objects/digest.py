"""A short stand-in for nested values, to compare them across ranks and attempts."""

import dataclasses
import hashlib
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from launcher.training.sharding.tensors import is_sharded


def digest(value: Any, numbers_only: bool = False) -> str:
    """Checkpoints hold digests of samples with `numbers_only`: never change what that gives."""
    total = hashlib.sha256()
    for part in _parts(value, numbers_only):
        total.update(part)
    return total.hexdigest()


def _parts(value: Any, numbers_only: bool) -> Iterator[bytes]:
    if is_sharded(value):  # a checkpoint has each rank's part anyway
        yield repr(value.shape).encode()
    elif isinstance(value, torch.Tensor):
        dense = value.detach().cpu().to_dense().reshape(-1).clone(memory_format=torch.contiguous_format)
        yield dense.view(torch.uint8).numpy().tobytes()
    elif isinstance(value, np.ndarray | np.number) and value.dtype.kind in "biufc":
        yield value.tobytes()
    elif isinstance(value, int | float):
        yield repr(value).encode()
    elif isinstance(value, Mapping):
        yield from _parts(list(value.values() if numbers_only else value.items()), numbers_only)
    elif isinstance(value, list | tuple) or (isinstance(value, deque) and not numbers_only):
        for item in value:
            yield from _parts(item, numbers_only)
            yield b"" if numbers_only else b","
    elif dataclasses.is_dataclass(value):
        yield from _parts([getattr(value, field.name) for field in dataclasses.fields(value)], numbers_only)
    elif numbers_only:
        return
    elif isinstance(value, str | bytes | set | frozenset) or value is None:
        yield repr(sorted(map(repr, value)) if isinstance(value, set | frozenset) else value).encode()
    elif hasattr(value, "tobytes"):  # a picture
        yield value.tobytes()
    elif hasattr(value, "__dict__") and not callable(value):  # its repr may hold its address
        yield from _parts({name: item for name, item in vars(value).items() if _is_data(item)}, numbers_only)


def _is_data(value: Any) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray | int | float | str | bytes | list | tuple | Mapping)
