"""A short stand-in for a batch or a piece of state, to tell whether two are the same."""

import dataclasses
import hashlib
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

LARGE = 2**16  # a floating tensor with more elements is summed up on its device, and not copied


def digest(value: Any) -> str:
    hashed = hashlib.blake2b(digest_size=8)
    for piece in _pieces(value):
        hashed.update(piece)
    return hashed.hexdigest()


def _pieces(value: Any) -> Iterator[bytes]:
    if isinstance(value, torch.Tensor):
        yield _bytes_of(value.detach())
    elif isinstance(value, np.ndarray) and value.dtype != object:
        yield value.tobytes()
    elif isinstance(value, Mapping):
        yield from _pieces(list(value.items()))
    elif isinstance(value, list | tuple | deque | np.ndarray):
        for item in value:
            yield from _pieces(item)
    elif dataclasses.is_dataclass(value):
        yield from _pieces([getattr(value, field.name) for field in dataclasses.fields(value)])
    elif isinstance(value, set):
        yield repr(sorted(map(repr, value))).encode()
    elif isinstance(value, int | float | complex | str | bytes | np.generic):
        yield f"{value!r},".encode()
    else:
        yield type(value).__name__.encode()  # its repr may hold an address


def _bytes_of(tensor: torch.Tensor) -> bytes:
    if tensor.is_nested:
        return b"".join(map(_bytes_of, tensor.unbind()))
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    if tensor.layout != torch.strided:
        tensor = tensor.to_sparse_coo().coalesce().values()
    if tensor.numel() > LARGE and tensor.dtype in (torch.float32, torch.float16, torch.bfloat16):
        norm = torch.linalg.vector_norm(tensor, dtype=torch.float32)
        tensor = torch.cat([tensor.flatten()[:: tensor.numel() // 1024].float(), norm[None]])
    return torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.flatten()).view(torch.uint8).numpy().tobytes()
