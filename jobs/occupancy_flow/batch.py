"""Compact batches, expanded on the device, with no host sync and no graph break."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jobs.occupancy_flow.raster.grids import Waypoints
from jobs.occupancy_flow.raster.sample import INPUTS, TABLES

# What a model's `forward` may take, and the input that each argument comes from.
ARGUMENTS = {"road_map" if name == "map" else name: name for name in INPUTS} | {
    f"{name}_valid": name for name in TABLES
}


class Batch(NamedTuple):
    """The standard inputs and the truth: float32, except for the boolean `actors_valid`."""

    history: Tensor  # [B, 2, T, 2H, 2W]: vehicles; pedestrians or cyclists. The current step is last.
    flow: Tensor  # [B, 2, 2H, 2W]: vehicles' (dx, dy) in cells, from the current step back to the first
    map: Tensor  # [B, 3, H, W], from 0 to 1
    actors: Tensor  # [B, 64, T, 8]: x, y, vx, vy and yaw in the ego's frame, and the class; 48 near, 16 approaching
    actors_valid: Tensor  # [B, 64, T]
    truth: Waypoints | None  # [B, K, H, W], flow [B, K, H, W, 2]; None in the test split

    @property
    def present(self) -> Tensor:
        """[B, H, W]: the vehicles at the current step, on the task's grid."""
        height, width = self.map.shape[-2:]
        return self.history[:, 0, -1].narrow(-2, height // 2, height).narrow(-1, width // 2, width)


def _unpack(packed: Tensor, width: int) -> Tensor:
    shifts = torch.arange(7, -1, -1, device=packed.device).to(torch.uint8)
    return (packed.unsqueeze(-1) >> shifts & 1).flatten(-2)[..., :width].float()


def expand_truth(batch: Mapping[str, Any]) -> Waypoints:
    flow = batch["true_flow"]
    observed, occluded, flow_origin = _unpack(batch["true_occupancy"], flow.shape[-2]).unbind(1)
    return Waypoints(observed, occluded, flow, flow_origin)


def expand_argument(batch: Mapping[str, Any], name: str, grid_width: int) -> Tensor:
    """One of the `ARGUMENTS`: a float32 grid with its channels first, a table, or a table's boolean mask."""
    if name == "history":
        return _unpack(batch[name], 2 * grid_width)
    if name in ("flow", "step_flow"):
        return batch[name].movedim(-1, -3).float()
    if name in ("road_map", "wide_map"):
        return batch[ARGUMENTS[name]].float() / 255
    return batch[name]


def expand(batch: Mapping[str, Any]) -> Batch:
    """Expands collated samples that have the standard inputs."""
    width = batch["map"].shape[-1]
    return Batch(
        history=expand_argument(batch, "history", width),
        flow=expand_argument(batch, "flow", width),
        map=expand_argument(batch, "road_map", width),
        actors=batch["actors"],
        actors_valid=batch["actors_valid"],
        truth=expand_truth(batch) if "true_flow" in batch else None,
    )
