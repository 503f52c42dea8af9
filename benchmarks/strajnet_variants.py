"""What `occupancy_scores` trains beside the demo's STrajNet, to find out why that starts slowly.

`quick`'s settings, a lower rate, Glorot's starting weights and a convolution around the patches each add at most .04 to
its observed AUC on 106 real scenes, and five plain convolutions reach .501 in 128 steps. It overfits one real scene to
an AUC of 1.00, and no fault is known in it.
"""

import math

import torch
from torch import Tensor, nn

from jobs.occupancy_flow import Model
from jobs.occupancy_flow.models.strajnet import SmallSTrajNet
from jobs.occupancy_flow.models.strajnet.decoder import OCCUPANCY_PRIOR
from jobs.occupancy_flow.task import TaskConfig


class WithFineSkip(SmallSTrajNet):
    """Adds one convolution from the vehicles' history to the logits, which goes around the 4 x 4 patches."""

    def __init__(self, params: SmallSTrajNet.Params, task: TaskConfig) -> None:
        super().__init__(params, task)
        self.skip = nn.Conv2d(task.history_steps, 2 * task.num_waypoints, 3, padding=1)

    def forward(
        self, history: Tensor, flow: Tensor, road_map: Tensor, actors: Tensor, actors_valid: Tensor
    ) -> tuple[Tensor, Tensor]:
        logits, flow = super().forward(history, flow, road_map, actors, actors_valid)
        height, width = self.task.grid_shape
        vehicles = history[:, 0].narrow(2, height // 2, height).narrow(3, width // 2, width)
        return logits + self.skip(vehicles).unflatten(1, (-1, 2)).movedim(2, -1), flow


class WithGlorotStart(SmallSTrajNet):
    """Starts from Glorot's weights, as the authors' Keras layers do. Ours start from PyTorch's smaller ones."""

    def __init__(self, params: SmallSTrajNet.Params, task: TaskConfig) -> None:
        super().__init__(params, task)
        for layer in self.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d):
                nn.init.xavier_uniform_(layer.weight)


class Convolutions(Model):
    """A control with STrajNet's grids as its inputs, and no patches: five convolutions at the task's own resolution."""

    def __init__(self, params: Model.Params, task: TaskConfig, width: int = 24) -> None:
        super().__init__(params, task)
        self.first = nn.Conv2d(task.history_steps + 5, width, 3, padding=1)
        self.middle = nn.ModuleList(nn.Conv2d(width, width, 3, padding=gap, dilation=gap) for gap in (2, 4, 8))
        self.last = nn.Conv2d(width, 4 * task.num_waypoints, 3, padding=1)

    def forward(self, history: Tensor, flow: Tensor, road_map: Tensor) -> tuple[Tensor, Tensor]:
        height, width = self.task.grid_shape
        past = torch.cat([history[:, 0], flow / 4], 1).narrow(2, height // 2, height).narrow(3, width // 2, width)
        x = self.first(torch.cat([past, road_map], 1)).relu()
        for layer in self.middle:
            x = x + layer(x).relu()
        x = self.last(x).unflatten(1, (-1, 4)).movedim(2, -1)
        return x[..., :2] + math.log(OCCUPANCY_PRIOR), x[..., 2:]
