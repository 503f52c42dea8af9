"""The whole network: choose the vehicles, drive them, draw their futures and refine the drawing."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from jobs.occupancy_flow.models.base import Model
from jobs.occupancy_flow.models.rollout.context import NEAR_LANE_POINTS, Context
from jobs.occupancy_flow.models.rollout.drawing import draw_futures, draw_present
from jobs.occupancy_flow.models.rollout.driver import Driver, Futures, LaneFinder, futures_loss
from jobs.occupancy_flow.models.rollout.geometry import Boxes, Table, present_boxes, take
from jobs.occupancy_flow.models.rollout.refiner import Refiner
from jobs.occupancy_flow.raster.vectors import LANE_POINTS
from jobs.occupancy_flow.raster.view import to_cells
from jobs.occupancy_flow.task import TaskConfig
from jobs.occupancy_flow.womd.scene import MAX_AGENTS, STEP_SECONDS


class Driven(NamedTuple):
    futures: Futures
    rows: Tensor  # [B, N]: the vehicles' rows among the agents
    is_vehicle: Tensor  # [B, N]: false for the padding of a scene with fewer


def choose_vehicles(agents: Boxes, count: int, task: TaskConfig) -> Tensor:
    """[B, count] rows: first the vehicles whose straight path meets the grid, and of those the moving and the near."""
    seconds = torch.linspace(0, task.num_future_steps * STEP_SECONDS, 5, device=agents.yaw.device)
    path = agents.position + seconds[:, None, None, None] * agents.velocity
    (column, row), (height, width) = to_cells(path[..., 0], path[..., 1], task), task.grid_shape
    cells_off = torch.maximum((column - width / 2).abs() - width / 2, (row - height / 2).abs() - height / 2)
    meters_off = cells_off.relu().amin(0) / task.pixels_per_meter
    cost = meters_off + 0.1 * agents.position.norm(dim=-1) - 10 * agents.velocity.norm(dim=-1).clamp(max=1)
    return cost.masked_fill(~agents.is_vehicle, torch.inf).topk(count, largest=False).indices


class Rollout(Model):
    class Params(Model.Params):
        """The defaults are sized for a CPU and a grid of 64 x 64 cells."""

        vehicles: int = Field(default=28, ge=1, le=MAX_AGENTS)  # that are driven
        futures: int = Field(default=6, ge=3)  # for each
        lane_points: int = Field(default=640, ge=NEAR_LANE_POINTS, le=LANE_POINTS)  # that are read
        context_width: int = Field(default=96, ge=8)  # of a vehicle's vector
        driver_width: PositiveInt = 48  # of a future's memory
        refiner_width: PositiveInt = 24  # the U-Net's channels
        refiner_stride: Literal[1, 2, 4] = 1  # it reads the grid reduced by this
        dropout: float = Field(default=0.1, ge=0, lt=1)  # in the context

    grid_multiple = 32  # The refiner halves the grid three times, after its stride.
    params: Params

    def __init__(self, params: Params, task: TaskConfig) -> None:
        super().__init__(params, task)
        self.context = Context(params.context_width, task.history_steps, params.dropout)
        self.driver = Driver(params.context_width, params.driver_width, params.futures, task)
        self.refiner = Refiner(params.refiner_width, params.refiner_stride, task)

    def forward(
        self,
        agents: Tensor,
        agents_valid: Tensor,
        lanes: Tensor,
        lanes_valid: Tensor,
        lights: Tensor,
        lights_valid: Tensor,
        stop_signs: Tensor,
        stop_signs_valid: Tensor,
    ) -> tuple[Tensor, Tensor, Driven]:
        near_lanes = Table(lanes[:, : self.params.lane_points], lanes_valid[:, : self.params.lane_points])
        boxes = present_boxes(agents, agents_valid)
        rows = choose_vehicles(boxes, self.params.vehicles, self.task)
        vehicles, ego = boxes.take(rows), boxes.take(torch.zeros_like(rows[:, :1]))

        signals = Table(lights, lights_valid), Table(stop_signs, stop_signs_valid)
        context = self.context(boxes, rows, Table(agents, agents_valid), near_lanes, *signals)
        futures = self.driver(context, vehicles, ego, LaneFinder(*near_lanes))
        drawing = draw_futures(futures, vehicles, self.task)
        logits, flow = self.refiner(drawing, *draw_present(boxes, rows, self.task), ego, *near_lanes)
        return logits, flow, Driven(futures, rows, vehicles.is_vehicle)

    def auxiliary_loss(self, extra: Driven, truth: Mapping[str, Tensor]) -> Tensor:
        """Each vehicle's own track teaches far more than the grids do, and goes on beyond their edge."""
        poses, valid = take(truth["agents"], extra.rows), take(truth["agents_valid"], extra.rows)
        return (futures_loss(extra.futures, poses, valid) * extra.is_vehicle[..., None]).mean(1)
