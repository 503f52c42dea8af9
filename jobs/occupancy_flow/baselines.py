"""Two predictions that need no training, to hold a model against. They are made on the batch's device."""

import torch
from torch import Tensor

from jobs.occupancy_flow.raster.grids import Waypoints
from jobs.occupancy_flow.task import TaskConfig
from jobs.occupancy_flow.womd.scene import STEP_SECONDS


def standing_still(present: Tensor, config: TaskConfig) -> Waypoints:
    """Copies the `present` occupancy, [B, H, W], to each waypoint."""
    observed = present[:, None].expand(-1, config.num_waypoints, -1, -1)
    return Waypoints(observed, torch.zeros_like(observed), observed.new_zeros(*observed.shape, 2))


def constant_velocity(boxes: Tensor, valid: Tensor, config: TaskConfig) -> Waypoints:
    """Moves each of the `boxes`, [B, N, 7], on at its present velocity, and draws it as the truth is drawn."""
    x, y, velocity_x, velocity_y, yaw, length, width = boxes[..., None, None].unbind(2)
    along, across = (
        torch.linspace(-0.5, 0.5, count, device=x.device) * (count > 1)
        for count in (config.agent_points_per_side_length, config.agent_points_per_side_width)
    )
    along, across = length * along[:, None], width * across
    x, y = x + yaw.cos() * along - yaw.sin() * across, y + yaw.sin() * along + yaw.cos() * across
    (rows, columns), scale, gap = config.grid_shape, config.pixels_per_meter, config.steps_per_waypoint

    def cells_at(step: int) -> Tensor:
        """[B, 2, points]: the column and row of each point, that many steps from now."""
        column = ((x + velocity_x * step * STEP_SECONDS) * scale).round() + config.sdc_x_in_grid
        row = ((y + velocity_y * step * STEP_SECONDS) * -scale).round() + config.sdc_y_in_grid
        return torch.stack([column, row], 1).flatten(2)

    is_drawn = valid[..., None, None].expand_as(x).flatten(1)
    waypoints = []
    for end in range(gap, config.num_future_steps + 1, gap):
        sums = x.new_zeros(len(x), 3, rows * columns)  # of dx, dy and the points
        for step in range(end - gap + 1 if config.cumulative_waypoints else end, end + 1):
            now = cells_at(step)
            column, row = now.unbind(1)
            counts = (is_drawn & (column >= 0) & (column < columns) & (row >= 0) & (row < rows))[:, None]
            values = torch.cat([cells_at(step - gap) - now, torch.ones_like(now[:, :1])], 1) * counts
            sums.scatter_add_(2, ((row * columns + column)[:, None] * counts).long().expand_as(values), values)
        waypoints.append(sums.unflatten(2, (rows, columns)).movedim(1, -1))
    flow, points = torch.stack(waypoints, 1).split(2, -1)
    observed = points[..., 0].clamp(max=1)
    return Waypoints(observed, torch.zeros_like(observed), flow / points.clamp(min=1))
