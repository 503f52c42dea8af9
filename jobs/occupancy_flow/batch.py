"""Compact batches, expanded on the device."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jobs.occupancy_flow.raster.grids import Waypoints


class Batch(NamedTuple):
    """What the model and the loss read: float32, except for the boolean `actors_valid`."""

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


def expand(batch: Mapping[str, Any]) -> Batch:
    """Expands collated samples where they lie, with no host sync and no graph break."""
    return Batch(
        history=_unpack(batch["history"], batch["flow"].shape[-2]),
        flow=batch["flow"].permute(0, 3, 1, 2),
        map=batch["map"].float() / 255,
        actors=batch["actors"],
        actors_valid=batch["actors_valid"],
        truth=expand_truth(batch) if "true_flow" in batch else None,
    )
