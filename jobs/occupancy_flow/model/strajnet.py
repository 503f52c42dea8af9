"""The whole network."""

from torch import Tensor, nn

from jobs.occupancy_flow.model.actors import TrajectoryEncoder, cross_attention
from jobs.occupancy_flow.model.decoder import Decoder
from jobs.occupancy_flow.model.flow_attention import FlowGuidedAttention
from jobs.occupancy_flow.model.settings import ModelParams
from jobs.occupancy_flow.model.swin import VisualEncoder

# The top map has a sixteenth of the grid's resolution, and a margin of half its size is cut from each side.
GRID_MULTIPLE = 32


class STrajNet(nn.Module):
    """Predicts `waypoints` grids of H x W cells (`grid`) from `steps` steps of history."""

    def __init__(self, params: ModelParams, *, grid: tuple[int, int], steps: int, waypoints: int) -> None:
        super().__init__()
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
        """Logits (observed, occluded) and flow (dx, dy, in cells), both float32 [B, waypoints, H, W, 2].

        Takes `history` [B, 2, steps, 2H, 2W], `flow` [B, 2, 2H, 2W], `road_map` [B, 3, H, W], `actors`
        [B, 64, steps, 8] and `actors_valid` [B, 64, steps].
        """
        pyramid = self.encoder(history[:, : self.classes].flatten(1, 2), flow, road_map)
        if self.flow_attention is None:
            queries = (pyramid.top.flatten(1, 2),) * len(self.cross_attention)
        else:
            queries = self.flow_attention(pyramid.top).unbind(1)
        context, seen = self.trajectories(actors, actors_valid), actors_valid.any(2)
        x = [query + block(query, context, seen) for query, block in zip(queries, self.cross_attention, strict=True)]
        logits, flow = self.decoder(x, pyramid)
        return logits.float(), flow.float()
