"""The tracks that the trajectory encoder reads."""

import numpy as np

from jobs.occupancy_flow.raster.view import EgoView, cos_sin, near_grid
from jobs.occupancy_flow.womd.scene import AGENT_TYPES, Tracks

NEAR_ACTORS = 48
APPROACHING_ACTORS = 16
_APPROACH_METERS = 20


def wrap_angle(angle: np.ndarray) -> np.ndarray:
    return (angle + np.pi) % (2 * np.pi) - np.pi


def select_actors(view: EgoView) -> tuple[np.ndarray, np.ndarray]:
    """[64, T, 8] states, zero where not valid, and the [64, T] mask of the valid ones.

    The first 48 rows are agents that have touched the grid, and the rest are closing in on it, each nearest first.
    A state is x, y, vx, vy and yaw in the ego's frame, then the class, one-hot.
    """
    config, tracks = view.config, Tracks(*(field[:, : view.now + 1] for field in view.tracks))
    valid = tracks.valid
    cos, sin = cos_sin(tracks.bbox_yaw)
    along = np.array([0.5, 0.5, -0.5, -0.5])[:, None, None] * tracks.length
    across = np.array([0.5, -0.5, 0.5, -0.5])[:, None, None] * tracks.width
    corners = near_grid(tracks.x + cos * along - sin * across, tracks.y + sin * along + cos * across, config)
    near = (corners & valid).any(axis=(0, 2))

    distance, agents = np.hypot(tracks.x, tracks.y), np.arange(len(valid))
    first, last = distance[agents, valid.argmax(axis=1)], distance[agents, view.now - valid[:, ::-1].argmax(axis=1)]
    close = valid[:, -1] & near_grid(tracks.x[:, -1], tracks.y[:, -1], config, _APPROACH_METERS)
    approaching = ~near & close & (last < first)

    classes = [np.broadcast_to(view.scene.agent_types[:, None] == kind, valid.shape) for kind in AGENT_TYPES.values()]
    motion = [tracks.x, tracks.y, tracks.velocity_x, tracks.velocity_y, wrap_angle(tracks.bbox_yaw)]
    states = np.where(valid[..., None], np.stack(motion + classes, axis=-1), np.float32(0))

    nearest_first = np.argsort(last, kind="stable")

    def rows(values: np.ndarray) -> np.ndarray:
        table = np.zeros((NEAR_ACTORS + APPROACHING_ACTORS, *values.shape[1:]), values.dtype)
        for part, group in zip(np.split(table, [NEAR_ACTORS]), (near, approaching), strict=True):
            chosen = nearest_first[group[nearest_first]][: len(part)]
            part[: len(chosen)] = values[chosen]
        return table

    return rows(states), rows(valid)
