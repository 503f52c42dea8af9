"""STrajNet with the constructor of the first release."""

from jobs.occupancy_flow.models.strajnet import network
from jobs.occupancy_flow.models.strajnet.settings import ModelParams
from jobs.occupancy_flow.task import TaskConfig

GRID_MULTIPLE = network.STrajNet.grid_multiple


class STrajNet(network.STrajNet):
    """Predicts `waypoints` grids of H x W cells (`grid`) from `steps` steps of history."""

    def __init__(self, params: ModelParams, *, grid: tuple[int, int], steps: int, waypoints: int) -> None:
        task = TaskConfig(
            num_past_steps=steps - 1,
            num_future_steps=waypoints,
            num_waypoints=waypoints,
            grid_height_cells=grid[0],
            grid_width_cells=grid[1],
        )
        super().__init__(params, task)
