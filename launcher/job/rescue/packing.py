"""A quick copy of nested state. Of a large tensor it has only a checksum, which tells later if that has changed."""

import io
import pickle
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from launcher.core.digest import digest
from launcher.job.rescue.checksums import checksum

LARGE_BYTES = 2**20

Fingerprint = tuple[torch.Size, torch.dtype, str]


class Torn(Exception):
    """The state of the last finished step is not whole. The message says why."""


class Packed(NamedTuple):
    structure: bytes
    values: list[Tensor]  # those of the small tensors, joined by type

    def __reduce__(self) -> tuple[Any, ...]:
        """torch's own way takes far longer."""
        values = [(each.dtype, each.cpu().view(torch.uint8).numpy().tobytes()) for each in self.values]
        return _from_bytes, (self.structure, values)


def pack(value: Any) -> Packed:
    packer = _Packer(structure := io.BytesIO())
    packer.dump(value)
    return Packed(structure.getvalue(), [torch.cat(group) for group in packer.groups])


def unpack(packed: Packed, large: Mapping[Fingerprint, Tensor]) -> Any:
    """Its tensors are on the CPU."""
    values = [each.cpu() for each in packed.values]

    def small_tensor(group: int, start: int, shape: tuple[int, ...]) -> Tensor:
        return values[group][start : start + torch.Size(shape).numel()].view(shape).clone()

    def large_tensor(shape: torch.Size, dtype: torch.dtype, sums: Tensor) -> Tensor:
        if (found := large.get((shape, dtype, digest(sums)))) is None:
            raise Torn(f"a large tensor of the shape {tuple(shape)} had changed since, or differs between ranks")
        return found

    return _Unpacker(packed.structure, {"_small": small_tensor, "_large": large_tensor}).load()


def fingerprint(tensor: Tensor) -> Fingerprint:
    return tensor.shape, tensor.dtype, digest(checksum(tensor))


class _Packer(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.groups: list[list[Tensor]] = []
        self._ends: dict[tuple[torch.dtype, torch.device], tuple[int, int]] = {}  # a type's group, and its length

    def reducer_override(self, value: Any) -> Any:
        is_dense = type(value) in (Tensor, nn.Parameter) and value.layout is torch.strided and not value.is_quantized
        if not is_dense or not value.numel():
            return NotImplemented
        if value.nbytes > LARGE_BYTES:
            return _large, (value.shape, value.dtype, checksum(value))
        kind = value.dtype, value.device
        group, start = self._ends.get(kind, (len(self.groups), 0))
        if not start:
            self.groups.append([])
        self.groups[group].append(value.detach().reshape(-1) if value.requires_grad or value.ndim != 1 else value)
        self._ends[kind] = group, start + value.numel()
        return _small, (group, start, tuple(value.shape))


class _Unpacker(pickle.Unpickler):
    def __init__(self, structure: bytes, makers: Mapping[str, Callable[..., Tensor]]) -> None:
        super().__init__(io.BytesIO(structure))
        self._makers = makers

    def find_class(self, module: str, name: str) -> Any:
        return self._makers[name] if module == __name__ else super().find_class(module, name)


def _small() -> None:
    """Only a name, which `_Unpacker` gives its meaning."""


def _large() -> None:
    """As `_small`."""


def _from_bytes(structure: bytes, values: list[tuple[torch.dtype, bytes]]) -> Packed:
    return Packed(structure, [torch.frombuffer(bytearray(data), dtype=dtype) for dtype, data in values])
