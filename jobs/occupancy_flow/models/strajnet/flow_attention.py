"""Flow-guided attention (FG-MSA): one head for each waypoint attends to features read at learned offsets."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def interpolation(position: Tensor, length: int) -> Tensor:
    """The weights, [..., length], that read an axis linearly at `position`, with zeros beyond its ends.

    Reading by matrix product is cheap on a map this small. Unlike `grid_sample` it has a deterministic backward.
    """
    return (1 - (position[..., None] - torch.arange(length, device=position.device)).abs()).relu()


def sample(maps: Tensor, row: Tensor, column: Tensor) -> Tensor:
    """Reads [..., rows, columns, channels] bilinearly at the points [..., n], giving [..., n, channels]."""
    weights = interpolation(row, maps.shape[-3])[..., None] * interpolation(column, maps.shape[-2])[..., None, :]
    return weights.flatten(-2) @ maps.flatten(-3, -2)


def relative_bias(table: Tensor, row: Tensor, column: Tensor) -> Tensor:
    """Each head's bias for every cell and point: [batch, heads, cells, n], from the points [batch, heads, n].

    `table` is [heads, 2 rows - 1, 2 columns - 1]. It is read at cell minus point, with zero at its centre.
    """

    def weights(position: Tensor, length: int) -> Tensor:
        return interpolation(torch.arange(length // 2, length, device=table.device) - position[..., None], length)

    by_row = (weights(row, table.shape[1]).flatten(2, 3) @ table).unflatten(2, (row.shape[2], -1))
    return (by_row @ weights(column, table.shape[2]).mT).flatten(-2).mT.contiguous()


class FlowGuidedAttention(nn.Module):
    """From the top map, [batch, rows, columns, width], to one for each waypoint, [batch, waypoints, cells, width]."""

    def __init__(self, width: int, waypoints: int, size: tuple[int, int]) -> None:
        super().__init__()
        self.heads, head_width = waypoints, math.ceil(width / waypoints)
        inner = waypoints * head_width
        self.spare_channels = inner - width
        self.query, self.key_value = nn.Linear(width, inner), nn.Linear(inner, 2 * inner)
        self.out = nn.Linear(inner, width)
        self.offset_conv = nn.Conv2d(inner, inner, 3, padding=1, groups=waypoints)
        self.offset_norm = nn.LayerNorm(inner, eps=1e-3)
        self.offset_out = nn.Linear(head_width, 2, bias=False)
        self.embed_offset = nn.Linear(2, width)
        self.bias_table = nn.Parameter(0.01 * torch.randn(waypoints, 2 * size[0] - 1, 2 * size[1] - 1))

    def _split(self, x: Tensor) -> Tensor:
        """[batch, ..., channels] to [batch, heads, ..., channels of a head]."""
        return x.unflatten(-1, (self.heads, -1)).movedim(-2, 1)

    def _offsets(self, query: Tensor) -> tuple[Tensor, Tensor]:
        """Rows and columns, each [batch, heads, rows, columns], reaching up to half the map."""
        x = self.offset_conv(query.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        x = self.offset_out(self._split(F.gelu(self.offset_norm(x), approximate="tanh")))
        # Half precision is too coarse for positions.
        down, right = x.float().tanh().unbind(-1)
        return down * (query.shape[1] / 2), right * (query.shape[2] / 2)

    def forward(self, x: Tensor) -> Tensor:
        query = self.query(x)
        down, right = self._offsets(query)
        row = (down + torch.arange(x.shape[1], device=x.device)[:, None]).flatten(2)
        column = (right + torch.arange(x.shape[2], device=x.device)).flatten(2)

        samples = sample(self._split(F.pad(x, (0, self.spare_channels))), row, column)
        key, value = self.key_value(samples.transpose(1, 2).flatten(2)).chunk(2, -1)
        bias = relative_bias(self.bias_table, row, column)
        attended = F.scaled_dot_product_attention(
            self._split(query.flatten(1, 2)), self._split(key), self._split(value), bias
        )
        x = x.flatten(1, 2) + self.out(attended.transpose(1, 2).flatten(2))
        return x[:, None] + self.embed_offset(torch.stack([down, right], -1).flatten(2, 3))
