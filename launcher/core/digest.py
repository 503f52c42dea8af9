"""Short stand-ins for nested values, to compare them across ranks and attempts.

Checkpoints hold all three kinds: never change what one gives.
"""

import dataclasses
import hashlib
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import numpy as np
import torch

LARGE = 2**16  # elements

_Kind = Literal["whole", "numbers", "quick"]


def digest(value: Any) -> str:
    return _hashed(hashlib.sha256(), value, "whole")


def digest_of_numbers(value: Any) -> str:
    """A digest of the numbers alone, without names, text and other objects."""
    return _hashed(hashlib.sha256(), value, "numbers")


def quick_digest(value: Any) -> str:
    """A cheap digest. It samples a large floating tensor on its device, and takes only the class of other objects."""
    return _hashed(hashlib.blake2b(digest_size=8), value, "quick")


def _hashed(total: Any, value: Any, kind: _Kind) -> str:
    for part in _parts(value, kind):
        total.update(part)
    return total.hexdigest()


def _parts(value: Any, kind: _Kind) -> Iterator[bytes]:
    only_numbers = kind == "numbers"
    if isinstance(value, torch.Tensor):
        yield _bytes_of(value.detach(), kind)
    elif isinstance(value, np.ndarray | np.number) and value.dtype.kind in "biufc":
        yield value.tobytes()
    elif isinstance(value, int | float):
        yield repr(value).encode()
    elif isinstance(value, Mapping):
        yield from _parts(list(value.values() if only_numbers else value.items()), kind)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _parts(item, kind)
            yield b"" if only_numbers else b","
    elif dataclasses.is_dataclass(value):
        yield from _parts([getattr(value, field.name) for field in dataclasses.fields(value)], kind)
    elif not only_numbers:
        yield from _other_parts(value, kind)


def _other_parts(value: Any, kind: _Kind) -> Iterator[bytes]:
    if isinstance(value, deque):
        yield from _parts(list(value), kind)
    elif isinstance(value, np.ndarray | np.generic):  # of text or objects, whose bytes would be addresses
        yield from _parts(value.tolist(), kind)
    elif isinstance(value, set | frozenset):
        yield repr(sorted(map(repr, value))).encode()
    elif isinstance(value, str | bytes | complex | None):
        yield repr(value).encode()
    elif hasattr(value, "tobytes"):  # a picture
        yield value.tobytes()
    elif kind == "whole" and hasattr(value, "__dict__") and not callable(value):
        yield from _parts({name: item for name, item in vars(value).items() if _is_data(item)}, kind)
    else:
        yield type(value).__name__.encode()  # its repr may hold its address


def _is_data(value: Any) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray | int | float | str | bytes | list | tuple | Mapping)


def _bytes_of(tensor: torch.Tensor, kind: _Kind) -> bytes:
    if hasattr(tensor, "device_mesh"):  # it is sharded, and a checkpoint has each rank's part anyway
        return repr(tensor.shape).encode()
    if tensor.is_nested:
        return b"".join(_bytes_of(each, kind) for each in tensor.unbind())
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    tensor = _summary_of(tensor) if kind == "quick" else tensor.cpu().to_dense()
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu").copy_(tensor.flatten())
    return flat.view(torch.uint8).numpy().tobytes()


def _summary_of(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.layout != torch.strided:
        tensor = tensor.to_sparse_coo().coalesce().values()
    if tensor.numel() <= LARGE or tensor.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return tensor
    norm = torch.linalg.vector_norm(tensor, dtype=torch.float32)
    return torch.cat([tensor.flatten()[:: tensor.numel() // 1024].float(), norm[None]])
