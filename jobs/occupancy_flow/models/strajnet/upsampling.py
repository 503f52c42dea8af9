"""Nearest upsampling by two and a 3 x 3 convolution, at a quarter of their cost.

Nearest upsampling puts zeros between the cells and then sums each 2 x 2 box. Convolutions commute, so the box can come
last. The 3 x 3 convolution then meets mostly zeros, which a transposed convolution of stride 2 skips.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def upsampling_taps(weight: Tensor) -> Tensor:
    """A convolution's weight as `UpsampledConvolution` takes it. The factor turns the box's mean into its sum."""
    return (4 * weight.flip(2, 3).transpose(0, 1)).contiguous(memory_format=torch.channels_last)


class UpsampledConvolution(torch.autograd.Function):
    """Has its own backward for two reasons.

    Autograd would keep the large map that goes into the box, which no gradient needs. And on a CPU, the library's
    gradient for the taps of a strided convolution takes twice as long as the matrix product that it amounts to.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, taps: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, taps)
        result = F.avg_pool2d(F.conv_transpose2d(x, taps, stride=2), 2, stride=1)
        # Given the bias, a CPU's transposed convolution takes 70% longer.
        return result.add_(bias[:, None, None])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:  # type: ignore[override]
        # Under autocast the forward pass ran in the gradient's precision.
        x, taps = (saved.to(gradient.dtype) for saved in ctx.saved_tensors)
        spread = F.avg_pool2d(gradient, 2, stride=1, padding=1)
        # The 3 x 3 patch that each cell of x wrote to: [batch, rows, columns, 3, 3, channels].
        patches = spread.unfold(2, 3, 2).unfold(3, 3, 2).movedim(1, -1)
        of_taps = torch.tensordot(x.movedim(1, -1), patches, ([0, 1, 2], [0, 1, 2])).movedim(-1, 1)
        return F.conv2d(spread, taps, stride=2), of_taps, gradient.sum((0, 2, 3))
