"""Tells whether tensors have changed, without a copy of the large ones and with the same answer on any device."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from launcher.job.objects.bits import as_integers

COPIED_BYTES = 2**16  # up to here, a copy is quicker than sums

_WIDTH = 1021  # a prime, so that rows and columns do not follow a tensor's own

_Views = tuple[list[Tensor], list[tuple[Tensor, Tensor]]]  # the bytes of the small tensors, the tables of the large


def checksum(tensor: Tensor) -> Tensor:
    """The sums of its bits by row and by column. One sum would miss values that have only moved, as a mask's do."""
    return _sums(*_table_of(tensor))


class Checksums:
    """Of a list of tensors, again and again. It keeps its views of them for as long as they stay where they are."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = [each for each in tensors if each.numel()]
        self._small = [each for each in self._tensors if each.nbytes <= COPIED_BYTES]
        self._large = [each for each in self._tensors if each.nbytes > COPIED_BYTES]
        self._addresses: list[int] | None = None
        self._views: _Views = [], []

    def take(self) -> list[Tensor]:
        if (addresses := list(map(Tensor.data_ptr, self._tensors))) != self._addresses:
            self._views = _views_of(self._small, self._large)
            have_gaps = [_in_memory_order(each).data_ptr() for each in self._tensors] != addresses
            self._addresses = None if have_gaps else addresses
        return _checksums(*self._views)

    def match(self, taken: list[Tensor], copy: Callable[[Tensor], Tensor]) -> bool:
        """Whether copies on the CPU hold what the tensors did when `taken` was."""
        now = _checksums(*_views_of(map(copy, self._small), map(copy, self._large)))
        return all(torch.equal(ours, theirs.cpu()) for ours, theirs in zip(now, taken, strict=True))


def _views_of(small: Iterable[Tensor], large: Iterable[Tensor]) -> _Views:
    return [_in_memory_order(each).view(torch.uint8) for each in small], list(map(_table_of, large))


def _checksums(small: list[Tensor], large: list[tuple[Tensor, Tensor]]) -> list[Tensor]:
    return [*([torch.cat(small)] if small else []), *(_sums(*each) for each in large)]


def _table_of(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Its bits in whole rows, and the rest."""
    bits = as_integers(_in_memory_order(tensor))
    whole = len(bits) - len(bits) % _WIDTH
    return bits[:whole].view(-1, _WIDTH), bits[whole:]


def _sums(table: Tensor, rest: Tensor) -> Tensor:
    return torch.cat((table.sum(0, dtype=rest.dtype), table.sum(1, dtype=rest.dtype), rest))


def _in_memory_order(tensor: Tensor) -> Tensor:
    """Flat, and a view unless it has gaps."""
    if not tensor.is_contiguous():
        tensor = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True)).contiguous()
    return tensor.detach().view(-1).as_strided((tensor.numel(),), (1,))
