"""Random changes to a scene, made before it is drawn, so that the inputs and the truth always agree."""

from dataclasses import replace
from typing import Annotated

import numpy as np
from pydantic import Field

from jobs.occupancy_flow.raster.view import check_horizon
from jobs.occupancy_flow.task import TaskConfig
from jobs.occupancy_flow.womd.scene import AGENT_TYPES, Scene, Tracks, Viewpoint
from launcher import Job

Probability = Annotated[float, Field(ge=0, le=1)]
_NEAR_METERS = 40  # Farther from the sensors, too much of the traffic is missing.


class AugmentParams(Job.Params):
    """The chance of a flip, another ego and another start time, and the largest turn and shift."""

    flip: Probability = 0.0
    other_ego: Probability = 0.0
    other_start: Probability = 0.0
    turn_degrees: float = Field(default=0.0, ge=0, le=180)
    shift_meters: float = Field(default=0.0, ge=0, allow_inf_nan=False)


def flipped(scene: Scene) -> Scene:
    """The mirror image, in which traffic keeps to the other side."""
    tracks, mirror = scene.tracks, np.array([1, -1], np.float32)
    return replace(
        scene,
        tracks=tracks._replace(y=-tracks.y, bbox_yaw=-tracks.bbox_yaw, velocity_y=-tracks.velocity_y),
        road=scene.road._replace(xy=scene.road.xy * mirror),
        lights=scene.lights._replace(xy=scene.lights.xy * mirror),
        light_log=scene.light_log._replace(xy=scene.light_log.xy * mirror),
    )


def started_at(scene: Scene, step: int, config: TaskConfig) -> Scene:
    """The scene with another current step. Waypoints that then fall after its end are empty: see `known_waypoints`."""
    recorded = min(scene.tracks.valid.shape[1] - 1 - step, config.num_future_steps)
    recorded -= recorded % config.steps_per_waypoint
    padding = [(0, 0), (0, config.num_future_steps - recorded)]
    tracks = Tracks(*(np.pad(values[:, : step + 1 + recorded], padding) for values in scene.tracks))
    return replace(scene, tracks=tracks, current=step, lights=scene.light_log.at(step))


def known_waypoints(scene: Scene, config: TaskConfig) -> np.ndarray:
    """[K] booleans: the waypoints at which anything was recorded."""
    recorded = scene.tracks.valid[:, scene.current - config.num_past_steps :]
    return np.array([recorded[:, step].any() for step in config.waypoint_steps])


def _start_steps(scene: Scene, config: TaskConfig) -> np.ndarray:
    """The steps that have a whole past, the ego, and the ego again at the first waypoint."""
    seen, gap = scene.tracks.valid[scene.ego], config.steps_per_waypoint
    steps = np.arange(config.num_past_steps, len(seen) - gap)
    return steps[seen[steps] & seen[steps + gap]]


def _egos(scene: Scene) -> np.ndarray:
    """The other vehicles near the ego."""
    x, y, valid = (values[:, scene.current] for values in (scene.tracks.x, scene.tracks.y, scene.tracks.valid))
    agents = np.flatnonzero(valid & (scene.agent_types == AGENT_TYPES["vehicles"]))
    near = np.hypot(x[agents] - x[scene.ego], y[agents] - y[scene.ego]) < _NEAR_METERS
    return agents[near & (agents != scene.ego)]


def augmented(scene: Scene, config: TaskConfig, params: AugmentParams, rng: np.random.Generator) -> Scene:
    check_horizon(scene, config)
    if rng.random() < params.other_start and len(steps := _start_steps(scene, config)):
        scene = started_at(scene, int(rng.choice(steps)), config)
    if rng.random() < params.other_ego and len(egos := _egos(scene)):
        scene = replace(scene, ego=int(rng.choice(egos)))
    if rng.random() < params.flip:
        scene = flipped(scene)
    limits = np.array([params.shift_meters, params.shift_meters, np.radians(params.turn_degrees)])
    return replace(scene, viewpoint=Viewpoint(*rng.uniform(-limits, limits)))
