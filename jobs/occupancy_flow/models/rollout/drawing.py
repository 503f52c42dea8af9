"""Draws blurred boxes on the grid. Each is worked out on a small patch of cells around it."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from jobs.occupancy_flow.models.rollout.driver import Futures
from jobs.occupancy_flow.models.rollout.geometry import Boxes
from jobs.occupancy_flow.raster.view import to_cells
from jobs.occupancy_flow.task import TaskConfig

PATCH_METERS = 17.5
_FAINTEST = -15.0  # A logit. Fainter values would multiply to denormal numbers, which CPUs are very slow with.
_SHARP_METERS = 0.15


class Drawing(NamedTuple):
    """[B, K, H, W]: the expected number of vehicles in each cell, and the sum of their flow by the same weights."""

    occupancy: Tensor
    dx: Tensor
    dy: Tensor


def _first_cell(centre: Tensor, side: int, cells: int) -> Tensor:
    """A patch at the border slides onto the grid, so no cell needs masking."""
    return (centre.detach() - (side - 1) / 2).round().nan_to_num().clamp(0, cells - side).long()


def draw_boxes(
    position: Tensor, yaw: Tensor, size: Tensor, spread: Tensor, weight: Tensor, carried: list[Tensor], task: TaskConfig
) -> list[Tensor]:
    """The chance that each cell is covered, summed over boxes; then that sum weighted by each of the `carried` values.

    Boxes are [..., N], with a last axis of 2 for `position`, `size` and `spread`, in metres. Grids are [..., H, W].
    """
    (height, width), scale = task.grid_shape, task.pixels_per_meter
    side = min(math.ceil(PATCH_METERS * scale), height, width)
    # Patches are [..., rows, columns, N]: with the boxes last, each operation runs over long rows of memory.
    x, y, yaw, weight = (values.contiguous()[..., None, None, :] for values in (*position.unbind(-1), yaw, weight))
    column, row = to_cells(x, y, task)
    offsets = torch.arange(side, device=position.device)[:, None]
    columns = _first_cell(column, side, width) + offsets
    rows = _first_cell(row, side, height) + offsets[:, None]
    right, up = (columns - column) / scale, (row - rows) / scale

    cos, sin = yaw.cos(), yaw.sin()
    # A cell counts as occupied if the box touches it, which makes the box nearly a cell larger.
    margin = 0.9 * (cos.abs() + sin.abs()).detach() / scale
    profiles = []
    for axis, (to_right, to_up) in enumerate([(cos, sin), (-sin, cos)]):
        blur = spread[..., None, None, :, axis].contiguous()
        half = (size[..., None, None, :, axis] + margin) / (2 * blur)
        distance = to_right / blur * right + to_up / blur * up
        profiles.append((half - distance.abs()).clamp(min=_FAINTEST).sigmoid())
        # The peak is that of a box under logistic noise: the more it is blurred, the fainter it is.
        weight = weight * (half / 2).tanh() / half.sigmoid()
    patches = profiles[0] * profiles[1] * weight

    cells = (rows * width + columns).flatten(-3)
    blank = patches.new_zeros(*cells.shape[:-1], height * width)
    layers = [patches, *(patches * values.contiguous()[..., None, None, :] for values in carried)]
    return [blank.scatter_add(-1, cells, layer.flatten(-3)).unflatten(-1, (height, width)) for layer in layers]


def draw_futures(futures: Futures, vehicles: Boxes, task: TaskConfig) -> Drawing:
    weight = futures.log_share.exp() * futures.in_sight.sigmoid() * vehicles.is_vehicle[..., None, None]
    size = vehicles.size[:, :, None, None].expand_as(futures.position)
    position, yaw, size, spread, weight, step = (
        values.flatten(1, 2).transpose(1, 2)  # to [B, K, boxes]
        for values in (futures.position, futures.yaw, size, futures.spread, weight, futures.step)
    )
    right, up = (step * task.pixels_per_meter).unbind(-1)
    return Drawing(*draw_boxes(position, yaw, size, spread, weight, [-right, up], task))


def draw_present(agents: Boxes, driven_rows: Tensor, task: TaskConfig) -> tuple[Tensor, Tensor]:
    """Each [B, 1, H, W]: all vehicles where they are now, and those among them that are not driven."""
    weight, spread = agents.is_vehicle.float(), torch.full_like(agents.size, _SHARP_METERS)
    is_left = torch.ones_like(weight).scatter(1, driven_rows, 0)
    present, standing = draw_boxes(agents.position, agents.yaw, agents.size, spread, weight, [is_left], task)
    return present[:, None], standing[:, None]
