"""Tells whether tensors have changed, without a copy of the large ones and with the same answer on any device."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

COPIED_BYTES = 2**16  # up to here, a copy is quicker than sums

_WIDTH = 1021  # a prime, so that rows and columns do not follow a tensor's own
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.int64}


def checksum(tensor: Tensor) -> Tensor:
    """The sums of its bits by row and by column. One sum would miss values that have only moved, as a mask's do."""
    bits = _in_memory_order(tensor).view(_INTEGERS[tensor.element_size()])
    whole = len(bits) - len(bits) % _WIDTH
    table = bits[:whole].view(-1, _WIDTH)
    return torch.cat((table.sum(0, dtype=bits.dtype), table.sum(1, dtype=bits.dtype), bits[whole:]))


class Checksums:
    """Of a list of tensors, again and again."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = tensors
        self._addresses: list[int] = []
        self._small: list[Tensor] = []
        self._large: list[Tensor] = []
        self._views: list[Tensor] = []

    def take(self) -> list[Tensor]:
        if (addresses := list(map(Tensor.data_ptr, self._tensors))) != self._addresses:
            self._addresses = addresses
            self._small = [each for each in self._tensors if _is_small(each)]
            self._large = [each for each in self._tensors if not _is_small(each)]
            self._views = list(map(_bytes_of, self._small))
        return _checksums(self._views, self._large)

    def match(self, taken: list[Tensor], copy: Callable[[Tensor], Tensor]) -> bool:
        """Whether copies on the CPU hold what the tensors did at the last `take`."""
        now = _checksums([_bytes_of(copy(each)) for each in self._small], list(map(copy, self._large)))
        return all(torch.equal(ours, theirs.cpu()) for ours, theirs in zip(now, taken, strict=True))


def _checksums(small: list[Tensor], large: list[Tensor]) -> list[Tensor]:
    return [*([torch.cat(small)] if small else []), *map(checksum, large)]


def _is_small(tensor: Tensor) -> bool:
    return 0 < tensor.nbytes <= COPIED_BYTES and _in_memory_order(tensor).data_ptr() == tensor.data_ptr()


def _bytes_of(tensor: Tensor) -> Tensor:
    return _in_memory_order(tensor).view(torch.uint8)


def _in_memory_order(tensor: Tensor) -> Tensor:
    """Flat, and a view unless it has gaps."""
    if not tensor.is_contiguous():
        tensor = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True)).contiguous()
    return tensor.detach().view(-1).as_strided((tensor.numel(),), (1,))
