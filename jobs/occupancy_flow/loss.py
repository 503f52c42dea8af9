"""The loss terms. Each is defined for one scene, so the way a batch is split does not change it."""

from collections.abc import Callable
from functools import partial
from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Discriminator, Field, Tag
from torch import Tensor

from jobs.occupancy_flow.added import added
from jobs.occupancy_flow.metrics import warp
from jobs.occupancy_flow.raster.grids import Waypoints
from launcher import Job

FOCAL_ALPHA, FOCAL_GAMMA = 0.25, 2
# The warped occupancy is exactly 0 wherever the flow misses its origin. This bounds the loss and its gradient there.
WARP_EPS = 1e-3


_Number = Annotated[float, Field(ge=0, allow_inf_nan=False)]
# Told apart by their form, so that an error speaks only of the form that was written.
Weight = Annotated[
    Annotated[_Number, Tag("one")] | Annotated[tuple[_Number, ...], Tag("each")],
    Discriminator(lambda weight: "each" if isinstance(weight, list | tuple) else "one"),
]


class LossParams(Job.Params):
    """The weight of each term: one number, or one for each waypoint. The first four are as STrajNet has them."""

    observed: Weight = 1000.0
    occluded: Weight = 1000.0
    flow: Weight = 2.0
    warp: Weight = 1000.0
    auxiliary: Weight = added(1.0)
    focal: bool = False

    def check_waypoints(self, waypoints: int) -> None:
        for name, weight in self:
            if isinstance(weight, tuple) and len(weight) != waypoints:
                raise ValueError(
                    f"loss.{name} has {len(weight)} weights, and the task has {waypoints} waypoints. "
                    "Give one number, or one for each waypoint."
                )


def _with_focal(entropy: Tensor, probability: Tensor, truth: Tensor) -> Tensor:
    alpha = FOCAL_ALPHA * truth + (1 - FOCAL_ALPHA) * (1 - truth)
    return entropy * (1 + alpha * (truth - probability).abs() ** FOCAL_GAMMA)


def _mean_where(values: Tensor, mask: Tensor, dim: int | tuple[int, ...]) -> Tensor:
    """Zero where the mask is empty."""
    return (values * mask).sum(dim) / mask.sum(dim).clamp(min=1)


def _weighted(values: Tensor, weight: Weight, reduce: Callable[[Tensor], Tensor]) -> Tensor:
    """Weighs `values`, [B, K, ...], and reduces them to [B]."""
    if not isinstance(weight, tuple):
        return weight * reduce(values)
    # Number by number, since copying them to the device as a tensor would wait for it.
    return reduce(torch.stack([factor * part for factor, part in zip(weight, values.unbind(1), strict=True)], 1))


def scene_losses(
    logits: Tensor,
    flow: Tensor,
    truth: Waypoints,
    params: LossParams,
    known: Tensor | None = None,
    auxiliary: Tensor | None = None,
) -> dict[str, Tensor]:
    """The weighted terms, each [B], from float32 logits (observed, occluded) and flow, both [B, K, H, W, 2].

    Waypoints that are not `known`, [B, K], add nothing. `auxiliary`, [B, K], is the model's own term.
    """

    def mean_of_known(values: Tensor) -> Tensor:
        if known is None:
            return values.mean(tuple(range(1, values.dim())))
        return (values.reshape(*known.shape, -1).mean(2) * known).mean(1)

    losses, probabilities = {}, []
    for name, grid in zip(("observed", "occluded"), logits.unbind(-1), strict=True):
        grid, target = grid.contiguous(), getattr(truth, name)
        probabilities.append(grid.sigmoid())
        entropy = F.binary_cross_entropy_with_logits(grid, target, reduction="none")
        entropy = _with_focal(entropy, probabilities[-1], target) if params.focal else entropy
        losses[name] = _weighted(entropy, getattr(params, name), mean_of_known)

    # The truth of a waypoint that is not known is empty, so these terms leave it out too.
    occupied = torch.maximum(truth.observed, truth.occluded)
    mean_of_occupied = partial(_mean_where, mask=occupied.amax((2, 3)), dim=1)
    moving = torch.maximum(*truth.flow.abs().unbind(-1)).sign()
    error = torch.add(*(flow - truth.flow).abs().unbind(-1))
    losses["flow"] = _weighted(_mean_where(error, moving, (2, 3)), params.flow, mean_of_occupied)

    if params.warp == 0:  # It costs as much as the other three together.
        losses["warp"] = torch.zeros_like(losses["flow"])
    else:
        warped = torch.add(*probabilities).clamp(max=1) * warp(truth.flow_origin, flow)
        entropy = -torch.log1p((occupied - warped).abs() / -(1 + WARP_EPS))
        entropy = _with_focal(entropy, warped, occupied) if params.focal else entropy
        losses["warp"] = _weighted(entropy.mean((2, 3)), params.warp, mean_of_occupied)

    if auxiliary is not None:
        losses["auxiliary"] = _weighted(auxiliary, params.auxiliary, mean_of_known)
    return losses
