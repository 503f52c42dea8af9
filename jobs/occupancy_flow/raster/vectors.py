"""Inputs that are tables and not pictures. Each comes with the mask of its valid rows, and is zero elsewhere.

Positions are metres from the ego, with x to the right of the grid and y up it.
"""

import numpy as np

from jobs.occupancy_flow.raster.actors import wrap_angle
from jobs.occupancy_flow.raster.view import EgoView, to_cells
from jobs.occupancy_flow.womd.scene import AGENT_TYPES, LIGHT_STATES, MAX_AGENTS, Road

LANE_POINTS, LIGHTS, STOP_SIGNS = 1024, 32, 16
LANE_SPACING_METERS = 3.0
_BEND_METERS = 15.0
_TYPICAL_SIZE_METERS = 4.7, 2.1

Table = tuple[np.ndarray, np.ndarray]


def _table(values: np.ndarray, rows: int, valid: np.ndarray | None = None) -> Table:
    """The first rows of `values`, padded to that many."""
    valid = np.ones(len(values), bool) if valid is None else valid
    table, mask = np.zeros((rows, *values.shape[1:]), np.float32), np.zeros((rows, *valid.shape[1:]), bool)
    table[: len(values)], mask[: len(values)] = np.where(valid[..., None], values, 0)[:rows], valid[:rows]
    return table, mask


def _nearest_to_grid(view: EgoView, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The order of points by their distance from the middle of the grid."""
    (column, row), (height, width) = to_cells(x, y, view.config), view.config.grid_shape
    return np.argsort(np.hypot(column - width / 2, row - height / 2), kind="stable")


def _observed_agents(view: EgoView) -> np.ndarray:
    """The ego, and then the others that have been seen, by their last distance from it."""
    tracks, valid = view.tracks, view.tracks.valid[:, : view.now + 1]
    seen = np.flatnonzero(valid.any(axis=1))
    last = seen, view.now - valid[seen, ::-1].argmax(axis=1)
    return seen[np.lexsort((np.hypot(tracks.x[last], tracks.y[last]), seen != view.scene.ego))]


def agents(view: EgoView) -> Table:
    """[128, T, 10]: x, y, vx, vy, yaw, length, width, and the class, one-hot."""
    order = _observed_agents(view)
    x, y, yaw, length, width, velocity_x, velocity_y, valid = (values[order, : view.now + 1] for values in view.tracks)
    classes = [np.broadcast_to(view.scene.agent_types[order, None] == kind, x.shape) for kind in AGENT_TYPES.values()]
    states = np.stack([x, y, velocity_x, velocity_y, wrap_angle(yaw), length, width, *classes], axis=-1)
    return _table(states, MAX_AGENTS, valid)


def boxes(view: EgoView) -> Table:
    """[128, 7]: x, y, vx, vy, yaw, length and width of the vehicles that are seen now."""
    states = agents(view)[0][:, -1]
    return _table(states[states[:, 7] > 0, :7], MAX_AGENTS)


def guessed_boxes(actors: np.ndarray) -> Table:
    """`boxes` for a stored sample that has none: those of its `actors`, all of one size."""
    states = actors[actors[:, -1, 5] > 0, -1, :5]
    return _table(np.hstack([states, np.tile(_TYPICAL_SIZE_METERS, (len(states), 1))]), MAX_AGENTS)


def agent_futures(view: EgoView) -> Table:
    """[128, K, 3]: x, y and yaw of the same agents at each waypoint."""
    tracks, at = view.tracks, np.ix_(_observed_agents(view), np.array(view.config.waypoint_steps))
    states = np.stack([tracks.x[at], tracks.y[at], wrap_angle(tracks.bbox_yaw[at])], axis=-1)
    return _table(states, MAX_AGENTS, tracks.valid[at])


def lanes(view: EgoView) -> Table:
    """[1024, 6], a point every 3 m: x, y, the direction of travel, the turn in the next 15 m, and 1 for a bike lane."""
    road = view.scene.road
    is_lane = road.type <= Road.BIKE_LANE
    (x, y), ids = view.place(*road.xy.compress(is_lane, axis=0).T), road.id[is_lane]
    points = x + 1j * y
    legs = np.diff(points)
    starts = np.flatnonzero((ids[1:] == ids[:-1]) & (legs != 0))
    if not len(starts):
        return _table(np.zeros((0, 6)), LANE_POINTS)

    # All lanes are laid end to end, and measured along their length.
    legs, ids = legs[starts], ids[starts]
    ends = abs(legs).cumsum(dtype=np.float64)
    marks = np.arange(0, ends[-1], LANE_SPACING_METERS)
    leg = np.searchsorted(ends, marks, side="right")
    direction = legs[leg] / abs(legs[leg])
    position = points[starts[leg] + 1] - direction * (ends[leg] - marks)

    last_legs = np.flatnonzero(np.append(ids[1:] != ids[:-1], True))
    ahead = np.minimum(np.searchsorted(ends, marks + _BEND_METERS), last_legs[np.searchsorted(last_legs, leg)])
    bend = np.angle(legs[ahead] * direction.conj())
    for_bikes = road.type[is_lane][starts[leg]] == Road.BIKE_LANE
    rows = np.column_stack([position.real, position.imag, direction.real, direction.imag, bend, for_bikes])
    return _table(rows[_nearest_to_grid(view, position.real, position.imag)], LANE_POINTS)


def lights(view: EgoView) -> Table:
    """[32, T, 5]: x and y of the stop point, then stop, caution and go, one-hot. A light keeps its row at all steps."""
    log = view.scene.light_log
    step = log.step - (view.scene.current - view.now)
    past = (step >= 0) & (step <= view.now)
    x, y = view.place(*log.xy[past].T)
    points, light = np.unique(x + 1j * y, return_inverse=True)
    states, valid = np.zeros((len(points), view.now + 1, 5), np.float32), np.zeros((len(points), view.now + 1), bool)
    states[light, step[past]] = np.column_stack([x, y, *(np.isin(log.state[past], kind) for kind in LIGHT_STATES)])
    valid[light, step[past]] = True
    order = _nearest_to_grid(view, points.real, points.imag)
    return _table(states[order], LIGHTS, valid[order])


def stop_signs(view: EgoView) -> Table:
    """[16, 2]: x and y."""
    x, y = view.place(*view.scene.road.xy[view.scene.road.type == Road.STOP_SIGN].T)
    return _table(np.column_stack([x, y])[_nearest_to_grid(view, x, y)], STOP_SIGNS)
