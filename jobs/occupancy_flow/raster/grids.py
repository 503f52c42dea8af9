"""Occupancy and flow grids, equal to those of Waymo's code."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jobs.occupancy_flow.raster.view import EgoView, cos_sin, near_grid
from jobs.occupancy_flow.task import TaskConfig, TaskLike, task_config
from jobs.occupancy_flow.womd.scene import AGENT_TYPES, Scene, Tracks
from launcher import UserError


class Waypoints(NamedTuple):
    """Grids at each waypoint, as NumPy arrays or tensors, with or without a leading batch axis.

    Occupancies are [K, H, W], from 0 to 1. `flow` is [K, H, W, 2]: (dx, dy) in cells, back to the waypoint before.
    `flow_origin`, the occupancy that the flow leads back to, is part of the truth only.
    """

    observed: Any
    occluded: Any
    flow: Any
    flow_origin: Any = None


def _unit_points(count: int) -> np.ndarray:
    return (np.arange(count) * (1 / (count - 1)) - 0.5 if count > 1 else np.zeros(1)).astype(np.float32)


class Rasteriser:
    """Draws agents on the config's grid by covering each box with points. `agents` is always a mask over the tracks."""

    def __init__(self, tracks: Tracks, config: TaskConfig) -> None:
        self._tracks, self._config = tracks, config
        self._along = _unit_points(config.agent_points_per_side_length)
        self._across = _unit_points(config.agent_points_per_side_width)[:, None]
        reach = np.hypot(tracks.length, tracks.width) / 2 + 1
        self._in_sight = tracks.valid & near_grid(tracks.x, tracks.y, config, reach)

    def _points(self, agents: np.ndarray, step: int) -> tuple[np.ndarray, np.ndarray]:
        """The rounded column and row of every point, as floats."""
        config, scale = self._config, np.float32(self._config.pixels_per_meter)
        x, y, yaw, length, width = (field[agents, step] for field in self._tracks[:5])
        cos, sin = cos_sin(yaw)

        def coordinate(centre: np.ndarray, along: np.ndarray, across: np.ndarray, scale: Any, ego: int) -> np.ndarray:
            # As [across, agents x along], in place: NumPy is far quicker on a few long rows than on many short ones.
            points = (across * self._across).repeat(len(self._along), 1)
            points += (along[:, None] * self._along).ravel()
            points += centre.repeat(len(self._along))
            points *= scale
            np.rint(points, out=points)
            points += ego
            return points.ravel()

        return (
            coordinate(x, cos * length, -sin * width, scale, config.sdc_x_in_grid),
            coordinate(y, sin * length, cos * width, -scale, config.sdc_y_in_grid),
        )

    def _cells(self, columns: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """The flat cell number of each point. Those off the grid get the number after the last."""
        height, width = self._config.grid_shape
        cells = rows.astype(np.int32) * width + columns.astype(np.int32)
        cells[(columns < 0) | (columns >= width) | (rows < 0) | (rows >= height)] = height * width
        return cells.astype(np.intp)

    def occupancy(self, agents: np.ndarray, steps: Iterable[int]) -> np.ndarray:
        """[H, W] booleans: the cells that the agents cover at any of the steps."""
        height, width = self._config.grid_shape
        grid = np.zeros(height * width + 1, bool)
        for step in steps:
            if (drawn := agents & self._in_sight[:, step]).any():
                grid[self._cells(*self._points(drawn, step))] = True
        return grid[:-1].reshape(height, width)

    def _with_flow(self, agents: np.ndarray, step: int, earlier: int) -> np.ndarray:
        """Those that have moved, and those that may share a cell with one. About half of all vehicles are parked."""
        agents = agents & self._in_sight[:, step] & self._tracks.valid[:, earlier]
        now, before = (np.stack([field[agents, at] for field in self._tracks[:5]]) for at in (step, earlier))
        moved, (x, y, yaw, length, width) = (now != before).any(axis=0), now
        near = np.ones((len(x), moved.sum()), bool)
        for centre, along, across in ((x, np.cos(yaw), np.sin(yaw)), (y, np.sin(yaw), np.cos(yaw))):
            reach = (abs(along * length) + abs(across * width)) / 2 + 1 / self._config.pixels_per_meter
            near &= abs(centre[:, None] - centre[moved]) < reach[:, None] + reach[moved]
        agents[np.flatnonzero(agents)] = near.any(axis=1)
        return agents

    def flows(self, agents: np.ndarray, spans: Sequence[tuple[int, int]], dtype: type = np.float32) -> np.ndarray:
        """[spans, H, W, 2]: for the points in each cell at a step, their mean displacement back to an earlier one."""
        height, width = self._config.grid_shape
        grids: np.ndarray = np.zeros((len(spans), height * width, 2), dtype)
        any_point = np.empty(height * width + 1, np.intp)
        for grid, (step, earlier) in zip(grids, spans, strict=True):
            drawn = self._with_flow(agents, step, earlier)
            after, before = self._points(drawn, step), self._points(drawn, earlier)
            # There are far fewer points than cells, so each cell's sums are kept under one of its points.
            cells = self._cells(*after)
            any_point[cells] = np.arange(len(cells))
            groups = any_point[cells]
            counts = np.bincount(groups, minlength=len(cells))
            hit = np.flatnonzero((counts > 0) & (cells < height * width))
            for axis in range(2):
                grid[cells[hit], axis] = np.bincount(groups, before[axis] - after[axis])[hit] / counts[hit]
        return grids.reshape(-1, height, width, 2)


def _waypoint_flows(raster: Rasteriser, agents: np.ndarray, spans: list[range], gap: int) -> np.ndarray:
    """A waypoint of several steps has the mean of those values that are not zero."""
    if len(spans[0]) == 1:
        return raster.flows(agents, [(span[0], span[0] - gap) for span in spans])
    flows = (raster.flows(agents, [(step, step - gap) for step in span]) for span in spans)
    return np.stack([each.sum(0) / np.count_nonzero(each, axis=0).clip(1).astype(np.float32) for each in flows])


def draw_waypoints(view: EgoView, agent_type: int) -> Waypoints:
    """The truth for one class, with boolean occupancies."""
    config, gap = view.config, view.config.steps_per_waypoint
    raster = Rasteriser(view.tracks, config)
    agents = view.scene.agent_types == agent_type
    observed = view.tracks.valid[:, : view.now + 1].any(axis=1)
    ends = config.waypoint_steps
    spans = [range(end - gap + 1 if config.cumulative_waypoints else end, end + 1) for end in ends]
    seen, unseen = (
        np.stack([raster.occupancy(agents & group, span) for span in spans]) for group in (observed, ~observed)
    )
    # A waypoint's flow leads back to the waypoint before, and the first one's to the present.
    origins = [raster.occupancy(agents, [step - gap for step in spans[0]]), *(seen | unseen)[:-1]]
    return Waypoints(seen, unseen, _waypoint_flows(raster, agents, spans, gap), np.stack(origins))


def ground_truth(scene: Scene, config: TaskLike = "", agents: str = "vehicles") -> Waypoints:
    """The official float32 grids of "vehicles", "pedestrians" or "cyclists". Only the config's horizon is used."""
    if agents not in AGENT_TYPES:
        raise UserError(f"There is no class {agents!r}. Choose one of: {', '.join(AGENT_TYPES)}.")
    if not scene.has_future:
        raise UserError(
            f"Scene {scene.scenario_id} has no future, as in the test split. Use training or validation data."
        )
    grids = draw_waypoints(EgoView(scene, task_config(config)), AGENT_TYPES[agents])
    return Waypoints(*(grid.astype(np.float32, copy=False) for grid in grids))
