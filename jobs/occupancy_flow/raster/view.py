"""A scene as the task sees it: from the ego vehicle, and cut to the config's horizon.

The arithmetic is float32 and in the official order, since a point on the edge of a cell must round the same way.
"""

from typing import Any

import numpy as np

from jobs.occupancy_flow.task import TaskConfig
from jobs.occupancy_flow.womd.scene import Scene, Tracks
from launcher import UserError


def cos_sin(angle: np.ndarray | np.float32) -> tuple[np.ndarray, np.ndarray]:
    """Rounded from float64, because the last bit of NumPy's float32 versions depends on the processor."""
    exact = np.asarray(angle, np.float64)
    return np.cos(exact).astype(np.float32), np.sin(exact).astype(np.float32)


def check_horizon(scene: Scene, config: TaskConfig) -> None:
    future_steps = scene.tracks.valid.shape[1] - scene.current - 1
    if config.num_past_steps > scene.current or (scene.has_future and config.num_future_steps > future_steps):
        raise UserError(
            f"Scene {scene.scenario_id} has {scene.current} past and {future_steps} future steps, but the task "
            f"config asks for {config.num_past_steps} and {config.num_future_steps}. Shorten its horizon."
        )


class EgoView:
    """`tracks` are in metres from the ego, which faces +y if the config says so. Step `now` is the current one."""

    def __init__(self, scene: Scene, config: TaskConfig) -> None:
        world, ego = scene.tracks, (scene.ego, scene.current)
        check_horizon(scene, config)
        self.scene, self.config, self.now = scene, config, config.num_past_steps
        shift_x, shift_y, turn = np.array(scene.viewpoint, np.float32)
        self._origin = world.x[ego] + shift_x, world.y[ego] + shift_y
        self._angle = np.float32(np.pi / 2) - world.bbox_yaw[ego] + turn if config.normalize_sdc_yaw else turn

        horizon = np.s_[:, scene.current - config.num_past_steps : scene.current + 1 + config.num_future_steps]
        valid = world.valid[horizon]
        x, y, yaw, length, width, *velocity = (np.where(valid, field[horizon], 0) for field in world[:-1])
        self.tracks = Tracks(*self.place(x, y), yaw + self._angle, length, width, *self._turn(*velocity), valid)

    def _turn(self, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        cos, sin = cos_sin(self._angle)
        return cos * x - sin * y, sin * x + cos * y

    def place(self, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """From world metres to metres from the ego."""
        return self._turn(x - self._origin[0], y - self._origin[1])


def to_cells(x: Any, y: Any, config: TaskConfig) -> tuple[Any, Any]:
    """From metres from the ego to an unrounded column and row, as arrays or tensors."""
    return x * config.pixels_per_meter + config.sdc_x_in_grid, config.sdc_y_in_grid - y * config.pixels_per_meter


def near_grid(x: np.ndarray, y: np.ndarray, config: TaskConfig, margin_meters: np.ndarray | float = 0) -> np.ndarray:
    """Whether points, in metres from the ego, lie on the grid or within a margin of it."""
    column, row = to_cells(x, y, config)
    height, width = config.grid_shape
    margin = margin_meters * config.pixels_per_meter
    return (abs(column - (width - 1) / 2) <= width / 2 + margin) & (abs(row - (height - 1) / 2) <= height / 2 + margin)
