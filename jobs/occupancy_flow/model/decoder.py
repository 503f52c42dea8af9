"""The pyramid decoder. Waypoints share its weights, so maps are [batch x waypoints, channels, rows, columns].

They stay channels-last in memory throughout. Both kinds of layer keep the published parameters, and fold them into a
cheaper operation with the same result.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from jobs.occupancy_flow.model.settings import ModelParams
from jobs.occupancy_flow.model.swin import Pyramid

# About one cell in a hundred is occupied. Starting there spares the first steps the work of finding that out.
OCCUPANCY_PRIOR = 0.01


class Up(nn.Conv2d):
    """Nearest upsampling by two, a 3 x 3 convolution and ELU, as one 4 x 4 transposed convolution at 4/9 the cost."""

    def __init__(self, channels: int, out_channels: int) -> None:
        super().__init__(channels, out_channels, 3)

    def forward(self, x: Tensor) -> Tensor:
        # Along each axis the taps (a, b, c) become (c, b + c, a + b, a).
        taps = F.pad(self.weight.flip(2, 3).transpose(0, 1), (1, 1, 1, 1))
        taps = taps[:, :, 1:] + taps[:, :, :-1]
        taps = taps[..., 1:] + taps[..., :-1]
        return F.elu_(F.conv_transpose2d(x, taps, self.bias, stride=2, padding=1))


class Skip(nn.Module):
    """A convolution along the waypoints over copies of one encoder map, and ELU.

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

    def forward(self, features: Tensor) -> Tensor:
        weights = (self.reach @ self.taps.flatten(1)).view_as(self.taps)
        x = features.flatten(1, 2)[:, None] @ weights
        x = F.elu_(x + self.bias.to(x.dtype))
        return x.view(-1, *features.shape[1:3], x.shape[-1]).permute(0, 3, 1, 2)


class Decoder(nn.Module):
    """From [batch, waypoints, cells, width] to occupancy logits and flow, each [batch, waypoints, rows, columns, 2]."""

    def __init__(self, params: ModelParams, waypoints: int) -> None:
        super().__init__()
        fine, coarse, top = params.widths
        eighth, quarter, half, full = params.decoder_widths
        self.up_coarse, self.skip_coarse = Up(top, eighth), Skip(coarse, eighth, waypoints)
        self.up_fine, self.skip_fine = Up(eighth, quarter), Skip(fine, quarter, waypoints)
        self.skip_flow = Skip(fine, quarter, waypoints)
        self.occupancy_head, self.flow_head = (
            nn.Sequential(Up(quarter, half), Up(half, full), nn.Conv2d(full, 2, 3, padding=1)) for _ in range(2)
        )
        nn.init.constant_(self.occupancy_head.get_parameter("2.bias"), math.log(OCCUPANCY_PRIOR))

    def forward(self, x: Tensor, pyramid: Pyramid) -> tuple[Tensor, Tensor]:
        leading = x.shape[:2]
        x = x.reshape(-1, *pyramid.top.shape[1:]).permute(0, 3, 1, 2)
        x = self.up_coarse(x) + self.skip_coarse(pyramid.coarse)
        x = self.up_fine(x) + self.skip_fine(pyramid.fine)
        logits, flow = self.occupancy_head(x), self.flow_head(x + self.skip_flow(pyramid.flow))
        return logits.permute(0, 2, 3, 1).unflatten(0, leading), flow.permute(0, 2, 3, 1).unflatten(0, leading)
