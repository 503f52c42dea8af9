"""STrajNet's four loss terms. Each is defined for one scene, so the way a batch is split does not change it."""

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from jobs.occupancy_flow.metrics import warp
from jobs.occupancy_flow.raster.grids import Waypoints
from launcher import Job

FOCAL_ALPHA, FOCAL_GAMMA = 0.25, 2
# The warped occupancy is exactly 0 wherever the flow misses its origin. This bounds the loss and its gradient there.
WARP_EPS = 1e-3


class LossParams(Job.Params):
    """The weight of each term, as published."""

    observed: float = Field(default=1000.0, ge=0, allow_inf_nan=False)
    occluded: float = Field(default=1000.0, ge=0, allow_inf_nan=False)
    flow: float = Field(default=2.0, ge=0, allow_inf_nan=False)
    warp: float = Field(default=1000.0, ge=0, allow_inf_nan=False)
    focal: bool = False


def _with_focal(entropy: Tensor, probability: Tensor, truth: Tensor) -> Tensor:
    alpha = FOCAL_ALPHA * truth + (1 - FOCAL_ALPHA) * (1 - truth)
    return entropy * (1 + alpha * (truth - probability).abs() ** FOCAL_GAMMA)


def _mean_where(values: Tensor, mask: Tensor, dim: int | tuple[int, ...]) -> Tensor:
    """Zero where the mask is empty."""
    return (values * mask).sum(dim) / mask.sum(dim).clamp(min=1)


def scene_losses(logits: Tensor, flow: Tensor, truth: Waypoints, params: LossParams) -> dict[str, Tensor]:
    """The weighted terms, each [B], from float32 logits (observed, occluded) and flow, both [B, K, H, W, 2]."""
    losses, probabilities = {}, []
    for name, grid in zip(("observed", "occluded"), logits.unbind(-1), strict=True):
        grid, target = grid.contiguous(), getattr(truth, name)
        probabilities.append(grid.sigmoid())
        entropy = F.binary_cross_entropy_with_logits(grid, target, reduction="none")
        losses[name] = (_with_focal(entropy, probabilities[-1], target) if params.focal else entropy).mean((1, 2, 3))

    occupied = torch.maximum(truth.observed, truth.occluded)
    counted = occupied.amax((2, 3))
    moving = torch.maximum(*truth.flow.abs().unbind(-1)).sign()
    error = torch.add(*(flow - truth.flow).abs().unbind(-1))
    losses["flow"] = _mean_where(_mean_where(error, moving, (2, 3)), counted, 1)

    warped = torch.add(*probabilities).clamp(max=1) * warp(truth.flow_origin, flow)
    entropy = -torch.log1p((occupied - warped).abs() / -(1 + WARP_EPS))
    entropy = _with_focal(entropy, warped, occupied) if params.focal else entropy
    losses["warp"] = _mean_where(entropy.mean((2, 3)), counted, 1)
    return {name: getattr(params, name) * loss for name, loss in losses.items()}
