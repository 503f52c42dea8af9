"""The pyramid decoder.

Its layers keep the published parameters, and fold them into cheaper operations with the same result. They take a map
for each waypoint: [batch, channels, rows, columns], channels-last in memory.
"""

import math
from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from jobs.occupancy_flow.models.strajnet.settings import ModelParams
from jobs.occupancy_flow.models.strajnet.swin import Pyramid
from jobs.occupancy_flow.models.strajnet.upsampling import UpsampledConvolution, upsampling_taps

# Few cells are occupied. Starting from a low probability spares the first steps the work of finding that out.
OCCUPANCY_PRIOR = 0.01

Maps = Iterable[Tensor]


class Up(nn.Module):
    """Nearest upsampling by two, a 3 x 3 convolution and ELU."""

    def __init__(self, channels: int, out_channels: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(channels, out_channels, 3, padding=1)

    def forward(self, maps: Maps) -> Maps:
        taps = upsampling_taps(self.conv.weight)
        # Lazy, so that a waypoint goes through a whole head in turn and backward holds the large gradients of one only.
        return (F.elu_(UpsampledConvolution.apply(x, taps, self.conv.bias)) for x in maps)


class Skip(nn.Module):
    """Adds copies of an encoder map, after a convolution along the waypoints and ELU.

    The copies are equal, so each waypoint needs only the sum of the taps that do not fall on the zero padding.
    """

    reach: Tensor

    def __init__(self, channels: int, out_channels: int, waypoints: int) -> None:
        super().__init__()
        bound = (channels * waypoints) ** -0.5
        self.taps = nn.Parameter(torch.empty(waypoints, channels, out_channels).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(out_channels))
        source = torch.arange(waypoints)[:, None] + torch.arange(waypoints) - (waypoints - 1) // 2
        self.register_buffer("reach", ((source >= 0) & (source < waypoints)).float(), persistent=False)

    def forward(self, maps: Maps, features: Tensor) -> list[Tensor]:
        matrices = (self.reach @ self.taps.flatten(1)).view_as(self.taps).mT.unbind()
        features = features.contiguous()
        skips = [F.elu(F.linear(features, matrix, self.bias)) for matrix in matrices]
        return [x + skip.permute(0, 3, 1, 2) for x, skip in zip(maps, skips, strict=True)]


class Readout(nn.Conv2d):
    """A 3 x 3 convolution to two channels. As a transposed one, its weight's gradient costs a CPU a third as much."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, 2, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        return F.conv_transpose2d(x, self.weight.flip(2, 3).transpose(0, 1), self.bias, padding=1)


class Head(nn.Module):
    """From a quarter of the resolution to two numbers for each cell."""

    def __init__(self, quarter: int, half: int, full: int, bias: float) -> None:
        super().__init__()
        self.up_half, self.up_full = Up(quarter, half), Up(half, full)
        self.out = Readout(full)
        self.out.bias = nn.Parameter(torch.full((2,), bias))

    def forward(self, maps: Maps) -> Tensor:
        return torch.stack([self.out(x).permute(0, 2, 3, 1) for x in self.up_full(self.up_half(maps))], 1)


class Decoder(nn.Module):
    """From each waypoint's [batch, cells, width] to logits and flow, both [batch, waypoints, rows, columns, 2]."""

    def __init__(self, params: ModelParams, waypoints: int) -> None:
        super().__init__()
        fine, coarse, top = params.widths
        eighth, quarter, half, full = params.decoder_widths
        self.up_coarse, self.skip_coarse = Up(top, eighth), Skip(coarse, eighth, waypoints)
        self.up_fine, self.skip_fine = Up(eighth, quarter), Skip(fine, quarter, waypoints)
        self.skip_flow = Skip(fine, quarter, waypoints)
        self.occupancy_head = Head(quarter, half, full, bias=math.log(OCCUPANCY_PRIOR))
        self.flow_head = Head(quarter, half, full, bias=0.0)

    def forward(self, waypoints: list[Tensor], pyramid: Pyramid) -> tuple[Tensor, Tensor]:
        maps = [x.view_as(pyramid.top).permute(0, 3, 1, 2) for x in waypoints]
        maps = self.skip_coarse(self.up_coarse(maps), pyramid.coarse)
        maps = self.skip_fine(self.up_fine(maps), pyramid.fine)
        return self.occupancy_head(maps), self.flow_head(self.skip_flow(maps, pyramid.flow))
