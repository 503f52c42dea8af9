"""The whole network."""

from torch import Tensor, nn

from jobs.occupancy_flow.models.base import Model
from jobs.occupancy_flow.models.strajnet.actors import TrajectoryEncoder, cross_attention
from jobs.occupancy_flow.models.strajnet.decoder import Decoder
from jobs.occupancy_flow.models.strajnet.flow_attention import FlowGuidedAttention
from jobs.occupancy_flow.models.strajnet.settings import ModelParams, SmallParams
from jobs.occupancy_flow.models.strajnet.swin import VisualEncoder
from jobs.occupancy_flow.task import TaskConfig


class STrajNet(Model):
    Params = ModelParams
    # The top map has a sixteenth of the grid's resolution, and a margin of half its size is cut from each side.
    grid_multiple = 32

    def __init__(self, params: ModelParams, task: TaskConfig) -> None:
        super().__init__(params, task)
        grid, steps, waypoints = task.grid_shape, task.history_steps, task.num_waypoints
        self.classes = 2 if params.pedestrians_and_cyclists else 1
        self.encoder = VisualEncoder(params, grid, self.classes * steps)
        self.flow_attention = None
        if params.flow_attention:
            self.flow_attention = FlowGuidedAttention(params.widths[2], waypoints, (grid[0] // 16, grid[1] // 16))
        self.trajectories = TrajectoryEncoder(params)
        self.cross_attention = nn.ModuleList(cross_attention(params) for _ in range(waypoints))
        self.decoder = Decoder(params, waypoints)

    def forward(
        self, history: Tensor, flow: Tensor, road_map: Tensor, actors: Tensor, actors_valid: Tensor
    ) -> tuple[Tensor, Tensor]:
        pyramid = self.encoder(history[:, : self.classes].flatten(1, 2), flow, road_map)
        if self.flow_attention is None:
            queries = (pyramid.top.flatten(1, 2),) * len(self.cross_attention)
        else:
            queries = self.flow_attention(pyramid.top).unbind(1)
        context, seen = self.trajectories(actors, actors_valid), actors_valid.any(2)
        x = [query + block(query, context, seen) for query, block in zip(queries, self.cross_attention, strict=True)]
        logits, flow = self.decoder(x, pyramid)
        return logits.float(), flow.float()


class SmallSTrajNet(STrajNet):
    Params = SmallParams
