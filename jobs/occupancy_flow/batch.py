"""Compact batches, expanded on the device, with no host sync and no graph break."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from jobs.occupancy_flow.raster.grids import Waypoints
from jobs.occupancy_flow.raster.sample import Inputs
from jobs.occupancy_flow.task import TaskConfig


def _unpack(packed: Tensor, width: int) -> Tensor:
    shifts = torch.arange(7, -1, -1, device=packed.device).to(torch.uint8)
    return (packed.unsqueeze(-1) >> shifts & 1).flatten(-2)[..., :width].float()


def expand_truth(batch: Mapping[str, Any]) -> Waypoints:
    flow = batch["true_flow"]
    observed, occluded, flow_origin = _unpack(batch["true_occupancy"], flow.shape[-2]).unbind(1)
    return Waypoints(observed, occluded, flow, flow_origin)


def expand_inputs(batch: Mapping[str, Any], names: Inputs, config: TaskConfig) -> dict[str, Tensor]:
    """The named inputs as a model takes them: float32 with channels first, and the boolean masks of the tables."""
    inputs = {}
    for name in names:
        if name == "history":
            inputs[name] = _unpack(batch[name], 2 * config.grid_width_cells)
        elif name in ("flow", "step_flow"):
            inputs[name] = batch[name].movedim(-1, -3)
        elif name in ("map", "wide_map"):
            inputs[name] = batch[name].float() / 255
        else:
            inputs[name], inputs[f"{name}_valid"] = batch[name], batch[f"{name}_valid"]
    return inputs


def expand_present(batch: Mapping[str, Any], config: TaskConfig) -> Tensor:
    """[B, H, W]: the vehicles at the current step, on the task's grid."""
    height, width = config.grid_shape
    vehicles = _unpack(batch["history"][:, 0, -1], 2 * width)
    return vehicles.narrow(-2, height // 2, height).narrow(-1, width // 2, width)
