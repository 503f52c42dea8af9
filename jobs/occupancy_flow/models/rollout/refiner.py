"""Corrects the drawing, and adds what no track foretells: the vehicles that have not been seen yet."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from jobs.occupancy_flow.models.rollout.drawing import Drawing
from jobs.occupancy_flow.models.rollout.geometry import Boxes
from jobs.occupancy_flow.raster.view import to_cells
from jobs.occupancy_flow.task import TaskConfig
from jobs.occupancy_flow.womd.scene import STEP_SECONDS

_LANE_RADIUS_METERS = 2.5
_TYPICAL_SPEED = 5.0  # Metres a second. The refiner reads and writes flow in this unit.
_STAYS = 0.7  # The chance, before correction, that a vehicle which was not driven stays in place and in sight.
_OCCLUDED_LOGIT = -5.0


def _conv(channels: int, out_channels: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(channels, out_channels, 3, stride, padding=1), nn.ReLU())


def _tent(distance: Tensor) -> Tensor:
    return (1 - distance.abs()).relu()


class UNet(nn.Module):
    """Works at a half, a quarter and an eighth of its input's resolution."""

    def __init__(self, channels: int, width: int, out_channels: int) -> None:
        super().__init__()
        self.to_half = nn.Sequential(nn.Conv2d(channels, width, 2, 2), nn.ReLU())
        self.to_quarter = _conv(width, width, 2)
        self.through_eighth = nn.Sequential(
            _conv(width, 2 * width, 2), _conv(2 * width, 2 * width), nn.ConvTranspose2d(2 * width, width, 2, 2)
        )
        self.from_quarter = nn.Sequential(_conv(width, width), nn.ConvTranspose2d(width, width, 2, 2))
        self.from_half, self.out = _conv(width, width), nn.ConvTranspose2d(width, out_channels, 2, 2)
        nn.init.normal_(self.out.weight, std=0.01)

    def forward(self, x: Tensor) -> Tensor:
        half = self.to_half(x.contiguous(memory_format=torch.channels_last))
        quarter = self.to_quarter(half)
        half = half + self.from_quarter(quarter + self.through_eighth(quarter))
        return self.out(self.from_half(half)).contiguous()


class Refiner(nn.Module):
    def __init__(self, width: int, stride: int, task: TaskConfig) -> None:
        super().__init__()
        self.stride, self.task = stride, task
        self.flow_unit = _TYPICAL_SPEED * task.steps_per_waypoint * STEP_SECONDS * task.pixels_per_meter
        self.unet = UNet(task.num_waypoints + 11, width, 3 * task.num_waypoints + 2)
        self.sharpness = nn.Parameter(torch.ones(task.num_waypoints, 1, 1))

    def _lane_map(self, lanes: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
        """How much lane is near each cell, [B, 1, H, W], and the direction of flow along it, [B, 2, H, W]."""
        x, y, right, up, _, for_bikes = lanes.unbind(-1)
        radius = _LANE_RADIUS_METERS * self.task.pixels_per_meter
        rows, columns = (
            _tent((centre[:, None, :, None] - torch.arange(cells, device=x.device)) / radius)
            for centre, cells in zip(to_cells(x, y, self.task)[::-1], self.task.grid_shape, strict=True)
        )
        # Flow points backward, and rows run down.
        values = torch.stack([torch.ones_like(x), -right, up], 1) * (valid * (1 - for_bikes))[:, None]
        amount, direction = ((rows * values[..., None]).mT @ columns).float().split([1, 2], 1)
        return amount, direction / (amount + 0.05)

    def _enlarged(self, x: Tensor) -> Tensor:
        """Bilinear, as two products: the backward pass of `interpolate` is not deterministic on CUDA."""
        for cells in self.task.grid_shape if self.stride > 1 else ():
            position = (torch.arange(cells, device=x.device) + 0.5) / self.stride - 0.5
            coarse = torch.arange(cells // self.stride, device=x.device)[:, None]
            x = x.mT @ _tent(position.clamp(0, len(coarse) - 1) - coarse)
        return x.float()

    def forward(
        self, drawing: Drawing, present: Tensor, standing: Tensor, ego: Boxes, lanes: Tensor, lanes_valid: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Logits and flow. `present` and `standing`, [B, 1, H, W], are all vehicles and those that were not driven."""
        lane, direction = self._lane_map(lanes, lanes_valid)
        with torch.no_grad():
            y, x = (torch.linspace(-1, 1, cells, device=lane.device) for cells in self.task.grid_shape)
            x, y = x.expand_as(lane), y[:, None].expand_as(lane)
            traffic = [part.sum(1, keepdim=True) for part in drawing]
            features = [
                drawing.occupancy.sqrt(),
                *(flow / (traffic[0] + 0.1) / (2 * self.flow_unit) for flow in traffic[1:]),
                *(present, standing, lane.clamp(max=2), direction, x, y),
                direction[:, :1] * x + direction[:, 1:] * y,  # Whether the lane leads into the grid.
                ego.velocity.norm(dim=-1)[..., None, None].expand_as(lane) / (2 * _TYPICAL_SPEED),
            ]
            picture = F.avg_pool2d(torch.cat(features, 1), self.stride)
        correction, occluded, speed, drift = self._enlarged(self.unet(picture)).split(
            [*3 * [self.task.num_waypoints], 2], 1
        )

        covered = drawing.occupancy + _STAYS * standing
        observed = self.sharpness * ((covered + 1e-3) / (1.02 - covered.clamp(max=1))).log() + correction
        occluded = occluded + _OCCLUDED_LOGIT - 3 * covered.detach().clamp(max=1)

        # A cell's flow is the mean over whatever may be in it. An unseen vehicle is taken to follow the lane.
        unseen = occluded.detach().sigmoid() + 1e-3
        total = drawing.occupancy + standing + unseen
        flow = [
            (drawn + unseen * self.flow_unit * ((speed + 1) * direction[:, axis, None] + drift[:, axis, None])) / total
            for axis, drawn in enumerate([drawing.dx, drawing.dy])
        ]
        return torch.stack([observed, occluded], -1), torch.stack(flow, -1)
