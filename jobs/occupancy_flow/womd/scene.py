"""A scene, whichever kind of record it came from. Units are world metres, radians and seconds."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

import numpy as np

MAX_AGENTS = 128
STEP_SECONDS = 0.1
_LARGEST_NUMBER = 1e7  # Metres: beyond this, float32 cannot tell cells apart.
AGENT_TYPES = {"vehicles": 1, "pedestrians": 2, "cyclists": 3}
# The states of a traffic light that mean stop, caution and go. The others are unknown.
LIGHT_STATES = ((1, 4, 7), (2, 5, 8), (3, 6))


class Road(IntEnum):
    """The types of map feature, numbered as in tf.Example records."""

    UNDEFINED_LANE = 0
    FREEWAY = 1
    SURFACE_STREET = 2
    BIKE_LANE = 3
    UNKNOWN_LINE = 5
    BROKEN_WHITE = 6
    SOLID_WHITE = 7
    DOUBLE_WHITE = 8
    BROKEN_YELLOW = 9
    BROKEN_DOUBLE_YELLOW = 10
    SOLID_YELLOW = 11
    SOLID_DOUBLE_YELLOW = 12
    PASSING_DOUBLE_YELLOW = 13
    UNKNOWN_EDGE = 14
    BOUNDARY = 15
    MEDIAN = 16
    STOP_SIGN = 17
    CROSSWALK = 18
    SPEED_BUMP = 19
    DRIVEWAY = 20


class Tracks(NamedTuple):
    """Each field is [agents, steps]: float32, except for the boolean `valid`."""

    x: np.ndarray
    y: np.ndarray
    bbox_yaw: np.ndarray
    length: np.ndarray
    width: np.ndarray
    velocity_x: np.ndarray
    velocity_y: np.ndarray
    valid: np.ndarray


class RoadGraph(NamedTuple):
    """The valid map points. A feature is a run of points with one id."""

    xy: np.ndarray
    type: np.ndarray
    id: np.ndarray


class Lights(NamedTuple):
    """The traffic lights that are known at the current step."""

    xy: np.ndarray
    state: np.ndarray


class LightLog(NamedTuple):
    """The traffic lights of all steps, with a row for each light at each step."""

    xy: np.ndarray = np.zeros((0, 2), np.float32)
    state: np.ndarray = np.zeros(0, np.int64)
    step: np.ndarray = np.zeros(0, np.int64)

    def at(self, step: int) -> Lights:
        return Lights(self.xy[self.step == step], self.state[self.step == step])


class Viewpoint(NamedTuple):
    """How the task's grid is moved from the ego: metres in the world, and the angle by which the scene then turns."""

    x: float = 0.0
    y: float = 0.0
    turn: float = 0.0


@dataclass(frozen=True)
class Scene:
    """Agents at 10 Hz and their map. `ego` indexes the agents, and `current` the steps."""

    scenario_id: str
    tracks: Tracks
    agent_types: np.ndarray
    ego: int
    current: int
    road: RoadGraph
    lights: Lights
    light_log: LightLog = field(default_factory=LightLog)
    viewpoint: Viewpoint = field(default_factory=Viewpoint)

    def __post_init__(self) -> None:
        valid = self.tracks.valid
        if not self.scenario_id:
            raise ValueError("it has no scenario id")
        if not (0 <= self.current < valid.shape[1] and valid[self.ego, self.current]):
            raise ValueError("the ego vehicle has no valid current state")
        numbers = [self.road.xy, self.lights.xy, *(values[valid] for values in self.tracks)]
        if not all((abs(values) < _LARGEST_NUMBER).all() for values in numbers):
            raise ValueError("a valid state or map point is not a finite number of a plausible size")

    @property
    def has_future(self) -> bool:
        """False in the test split."""
        return bool(self.tracks.valid[:, self.current + 1 :].any())
