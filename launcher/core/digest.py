"""Short stand-ins for nested values, to compare them across ranks and attempts.

Checkpoints hold the first three kinds: never change what one gives.
"""

import dataclasses
import hashlib
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import numpy as np
import torch

from launcher.core.nested import map_tensors

LARGE = 2**16  # elements

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.int64}
_WIDTH = 1021  # a prime, so that a checksum's rows and columns do not follow a tensor's own

_Kind = Literal["whole", "numbers", "quick"]


def digest(value: Any) -> str:
    return _hashed(hashlib.sha256(), value, "whole")


def digest_of_numbers(value: Any) -> str:
    """A digest of the numbers alone, without names, text and other objects."""
    return _hashed(hashlib.sha256(), value, "numbers")


def quick_digest(value: Any) -> str:
    """A cheap digest. It samples a large floating tensor on its device, and takes only the class of other objects."""
    return _hashed(hashlib.blake2b(digest_size=8), value, "quick")


def exact_digest(value: Any) -> str:
    """Of every bit, but a large tensor is summed where it is: hashing gigabytes would stall each save."""

    def stand_in(tensor: torch.Tensor, key: object) -> Any:
        is_large = tensor.layout is torch.strided and not tensor.is_quantized and tensor.numel() > LARGE
        return (
            str(tensor.dtype),
            tensor.shape,
            checksum(as_integers(tensor.detach().reshape(-1))) if is_large else tensor,
        )

    return _hashed(hashlib.blake2b(digest_size=8), map_tensors(stand_in, value), "whole")


def as_integers(flat: torch.Tensor) -> torch.Tensor:
    """A tensor's bits as integers, whose sums are the same in any order and so on any device."""
    return flat.view(_INTEGERS[flat.element_size()])


def checksum(bits: torch.Tensor) -> torch.Tensor:
    """Their sums by row and by column. One sum would miss values that have only moved, as a mask's do."""
    whole = len(bits) - len(bits) % _WIDTH
    table = bits[:whole].view(-1, _WIDTH)
    return torch.cat((table.sum(0, dtype=bits.dtype), table.sum(1, dtype=bits.dtype), bits[whole:]))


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
    elif isinstance(value, list | tuple) and {int, float}.issuperset(map(type, value)):  # as below, only faster
        yield ("" if only_numbers else ",").join([*map(repr, value), ""]).encode()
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
