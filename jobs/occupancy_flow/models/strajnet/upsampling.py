"""Nearest upsampling by two and a 3 x 3 convolution, at a quarter of their cost.

Nearest upsampling puts zeros between the cells and then sums each 2 x 2 box. Convolutions commute, so the box can come
last. The 3 x 3 convolution then meets mostly zeros, which a transposed convolution of stride 2 skips.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def upsampling_taps(weight: Tensor) -> Tensor:
    """A convolution's weight as `UpsampledConvolution` takes it."""
    return weight.flip(2, 3).transpose(0, 1).contiguous(memory_format=torch.channels_last)


def _box_sums(x: Tensor) -> Tensor:
    """The sum of each 2 x 2 box. `avg_pool2d` is slow with few channels."""
    x = x[:, :, 1:] + x[:, :, :-1]
    return x[..., 1:] + x[..., :-1]


class UpsampledConvolution(torch.autograd.Function):
    """From [batch, channels, rows, columns] to twice the rows and columns, with a backward of its own.

    Autograd would fill a map with zeros for each slice of the box. And on a CPU, the library's gradient for the taps
    of a strided convolution takes twice as long as the matrix product that it amounts to.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, taps: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, taps)
        # Given the bias, a CPU's transposed convolution takes 70% longer.
        # It goes in before the box, since torch 2.11 compiles a wrong backward for a result that was changed in place.
        return _box_sums(F.conv_transpose2d(x, taps, stride=2).add_(bias[:, None, None] / 4))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        # Under autocast the forward pass ran in the gradient's precision.
        x, taps = (saved.to(gradient.dtype) for saved in ctx.saved_tensors)
        spread = _box_sums(F.pad(gradient, (1, 1, 1, 1)))
        # The 3 x 3 patch that each cell of x wrote to: [batch, rows, columns, 3, 3, channels].
        patches = spread.unfold(2, 3, 2).unfold(3, 3, 2).movedim(1, -1)
        of_taps = torch.tensordot(x.movedim(1, -1), patches, ([0, 1, 2], [0, 1, 2])).movedim(-1, 1)
        return F.conv2d(spread, taps, stride=2), of_taps, gradient.sum((0, 2, 3))
