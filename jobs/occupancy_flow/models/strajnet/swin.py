"""The visual encoder: Swin transformer stages over the rasters. Feature maps are [batch, rows, columns, channels]."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from jobs.occupancy_flow.models.strajnet.settings import ModelParams

PATCH = 4
MASKED = -100.0

Size = tuple[int, int]


class Pyramid(NamedTuple):
    """Features over the output grid, at 1/4, 1/4, 1/8 and 1/16 of its resolution."""

    flow: Tensor
    fine: Tensor
    coarse: Tensor
    top: Tensor


def centre(x: Tensor) -> Tensor:
    """The central half of a map: the input rasters reach twice as far as the output grid."""
    rows, columns = x.shape[1:3]
    return x[:, rows // 4 : rows - rows // 4, columns // 4 : columns - columns // 4]


class WindowAttention(nn.Module):
    """Self-attention within windows, with a learned bias for each relative position."""

    bias_index: Tensor
    seam_mask: Tensor

    def __init__(self, width: int, heads: int, size: Size, window: int, shifted: bool) -> None:
        super().__init__()
        self.heads = heads
        # The largest window that tiles the map, so that nothing needs padding.
        self.window = rows, columns = [max(n for n in range(1, window + 1) if side % n == 0) for side in size]
        self.shift = [n // 2 if shifted and n < side else 0 for n, side in zip(self.window, size, strict=True)]
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.bias_table = nn.Parameter(torch.zeros(heads, (2 * rows - 1) * (2 * columns - 1)))

        cell = (torch.arange(rows)[:, None] * (2 * columns - 1) + torch.arange(columns)).flatten()
        self.register_buffer("bias_index", (cell[:, None] - cell + cell[-1]).flatten(), persistent=False)

        # A shift wraps the first rows and columns round to the far side, where they must not meet their new neighbours.
        wrapped = [torch.arange(side) >= side - shift for side, shift in zip(size, self.shift, strict=True)]
        region = self._windows((2 * wrapped[0][:, None] + wrapped[1])[None, ..., None])[0]
        self.register_buffer("seam_mask", (region != region.mT)[:, None], persistent=False)

    def _windows(self, x: Tensor) -> Tensor:
        """[batch, rows, columns, channels] to [batch, windows, cells, channels]."""
        x = x.unflatten(2, (-1, self.window[1])).unflatten(1, (-1, self.window[0]))
        return x.transpose(2, 3).flatten(3, 4).flatten(1, 2)

    def forward(self, x: Tensor) -> Tensor:
        batch, rows, columns, width = x.shape
        if any(self.shift):
            x = x.roll([-shift for shift in self.shift], (1, 2))
        x = self._windows(x)
        windows, cells = x.shape[1:3]

        # Windows count as heads, since the fused kernels take four dimensions and the mask differs by window.
        qkv = self.qkv(x).view(batch, windows, cells, 3, self.heads, -1).permute(3, 0, 1, 4, 2, 5).flatten(2, 3)
        bias = self.bias_table.index_select(1, self.bias_index).view(-1, cells, cells).to(qkv.dtype)
        bias = torch.where(self.seam_mask, MASKED, bias).view(1, -1, cells, cells)
        query, key, value = qkv.unbind()
        x = F.scaled_dot_product_attention(query, key, value, bias)

        x = x.reshape(batch, rows // self.window[0], columns // self.window[1], self.heads, *self.window, -1)
        x = self.out(x.permute(0, 1, 4, 2, 5, 3, 6).reshape(batch, rows, columns, width))
        return x.roll(self.shift, (1, 2)) if any(self.shift) else x


class Block(nn.Module):
    """A pre-norm Swin block. With `crop` it returns the centre alone, and spends its MLP on nothing else."""

    def __init__(self, attention: WindowAttention, width: int, drop_path: float, crop: bool) -> None:
        super().__init__()
        self.drop_path, self.crop = drop_path, crop
        self.attention = nn.Sequential(nn.LayerNorm(width), attention)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)
        )

    def _add(self, x: Tensor, branch: Tensor) -> Tensor:
        if not self.training or self.drop_path == 0:
            return x + branch
        return x + branch * F.dropout(branch.new_ones(len(x), 1, 1, 1), self.drop_path)

    def forward(self, x: Tensor) -> Tensor:
        x = self._add(x, self.attention(x))
        if self.crop:
            x = centre(x)
        # The MLP's hidden layer is a third of a block's memory and is quick to compute again.
        return self._add(x, checkpoint(self.mlp, x, use_reentrant=False, preserve_rng_state=False))


class Embed(nn.Module):
    """From a raster, [batch, channels, rows, columns], to a feature map with one cell for each patch."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.patches = nn.Conv2d(channels, width, PATCH, stride=PATCH)
        self.norm = nn.LayerNorm(width)

    def forward(self, raster: Tensor) -> Tensor:
        return self.norm(self.patches(raster.contiguous(memory_format=torch.channels_last)).permute(0, 2, 3, 1))


class Merge(nn.Module):
    """Halves the resolution and doubles the channels."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(4 * width)
        self.reduce = nn.Linear(4 * width, 2 * width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        neighbours = x.unflatten(2, (-1, 2)).unflatten(1, (-1, 2)).transpose(2, 3).flatten(3)
        return self.reduce(self.norm(neighbours))


def stage(params: ModelParams, level: int, grid: Size) -> nn.Sequential:
    """The blocks of one level. Stochastic depth rises evenly from the first block of the encoder to the last."""
    width, first, last = params.widths[level], sum(params.depths[:level]), sum(params.depths) - 1
    size = (2 * grid[0] // PATCH >> level, 2 * grid[1] // PATCH >> level)
    blocks = []
    for index in range(params.depths[level]):
        attention = WindowAttention(width, params.heads[level], size, params.window, shifted=index % 2 == 1)
        blocks.append(Block(attention, width, params.drop_path * (first + index) / last, crop=first + index == last))
    return nn.Sequential(*blocks)


class VisualEncoder(nn.Module):
    """Three stages over the occupancy history and the map, joined after the first by a branch over the past flow."""

    def __init__(self, params: ModelParams, grid: Size, history_channels: int) -> None:
        super().__init__()
        width = params.width
        self.embed_history, self.embed_map, self.norm = (
            Embed(history_channels, width),
            Embed(3, width),
            nn.LayerNorm(width),
        )
        self.flow_stage = nn.Sequential(Embed(2, width), nn.LayerNorm(width), stage(params, 0, grid))
        self.stages = nn.ModuleList(stage(params, level, grid) for level in range(3))
        self.merge_flow, self.merge_fine, self.merge_coarse = Merge(width), Merge(width), Merge(2 * width)

    def forward(self, history: Tensor, flow: Tensor, road_map: Tensor) -> Pyramid:
        road_map = self.embed_map(road_map)
        rows, columns = road_map.shape[1] // 2, road_map.shape[2] // 2
        x = self.norm(self.embed_history(history) + F.pad(road_map, (0, 0, columns, columns, rows, rows)))
        flow = self.flow_stage(flow)
        fine = self.stages[0](x)
        coarse = self.stages[1](self.merge_fine(fine) + self.merge_flow(flow))
        top = self.stages[2](self.merge_coarse(coarse))
        return Pyramid(centre(flow), centre(fine), centre(coarse), top)
