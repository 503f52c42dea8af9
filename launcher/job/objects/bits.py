"""A tensor's bits as integers, whose sums are the same in any order and so on any device."""

import torch
from torch import Tensor

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.int64}


def as_integers(flat: Tensor) -> Tensor:
    return flat.view(_INTEGERS[flat.element_size()])
