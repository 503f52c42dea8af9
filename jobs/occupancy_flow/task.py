"""The task config: the horizon, the waypoints and the grid."""

import math
from dataclasses import asdict, dataclass

import numpy as np
from google.protobuf import text_format
from google.protobuf.message import Message

from jobs.occupancy_flow.womd.protos import OccupancyFlowTaskConfig
from launcher import UserError

_POSITIVE = (
    "num_future_steps",
    "num_waypoints",
    "grid_height_cells",
    "grid_width_cells",
    "pixels_per_meter",
    "agent_points_per_side_length",
    "agent_points_per_side_width",
)


@dataclass(frozen=True)
class TaskConfig:
    """A checked `OccupancyFlowTaskConfig`. The defaults are the challenge's, and `str()` gives the text form."""

    num_past_steps: int = 10  # at 10 Hz
    num_future_steps: int = 80
    num_waypoints: int = 8
    cumulative_waypoints: bool = False  # a waypoint covers all steps since the one before
    grid_height_cells: int = 256
    grid_width_cells: int = 256
    sdc_y_in_grid: int = 192  # the ego's row
    sdc_x_in_grid: int = 128
    pixels_per_meter: float = 3.2
    agent_points_per_side_length: int = 48  # the points that cover each box
    agent_points_per_side_width: int = 16
    normalize_sdc_yaw: bool = True  # the ego faces up

    def __post_init__(self) -> None:
        for name in _POSITIVE:
            if not 0 < getattr(self, name) < math.inf:
                raise UserError(f"Task config: {name} is {getattr(self, name)}. Make it a positive number.")
        if self.num_past_steps < 0:
            raise UserError(f"Task config: num_past_steps is {self.num_past_steps}. Make it 0 or more.")
        if self.num_future_steps % self.num_waypoints:
            raise UserError(
                f"Task config: num_future_steps ({self.num_future_steps}) must be a multiple of "
                f"num_waypoints ({self.num_waypoints})."
            )
        if self.steps_per_waypoint > self.history_steps:
            raise UserError(
                f"Task config: waypoints are {self.steps_per_waypoint} steps apart, but flow can look back at most "
                f"num_past_steps + 1 = {self.history_steps}. Raise num_waypoints or lower num_future_steps."
            )

    @property
    def history_steps(self) -> int:
        """The past steps and the current one."""
        return self.num_past_steps + 1

    @property
    def steps_per_waypoint(self) -> int:
        return self.num_future_steps // self.num_waypoints

    @property
    def waypoint_steps(self) -> range:
        """Counted from the first past step."""
        gap = self.steps_per_waypoint
        return range(self.num_past_steps + gap, self.history_steps + self.num_future_steps, gap)

    @property
    def grid_shape(self) -> tuple[int, int]:
        return self.grid_height_cells, self.grid_width_cells

    def differences(self, other: "TaskConfig") -> str:
        """The fields in which `other` differs, for an error message."""
        theirs = asdict(other)
        return ", ".join(
            f"{key}: {ours} (not {theirs[key]})" for key, ours in asdict(self).items() if ours != theirs[key]
        )

    def __str__(self) -> str:
        return " ".join(f"{name}: {str(value).lower()}" for name, value in asdict(self).items())


TaskLike = TaskConfig | Message | str


def task_config(config: TaskLike = "") -> TaskConfig:
    """The task config from `OccupancyFlowTaskConfig` text or Waymo's message. Unset fields are the challenge's."""
    if isinstance(config, TaskConfig):
        return config
    text = text_format.MessageToString(config) if isinstance(config, Message) else config
    try:
        message = text_format.Parse(text, OccupancyFlowTaskConfig())
    except text_format.ParseError as error:
        raise UserError(f"Task config: {error} Write it like this: {TaskConfig()}") from None
    fields = {field.name: value for field, value in message.ListFields()}
    if "pixels_per_meter" in fields:  # The message holds a float32, in which 3.2 is 3.2000000477.
        fields["pixels_per_meter"] = float(str(np.float32(fields["pixels_per_meter"])))
    return TaskConfig(**fields)
