"""The challenge's seven metrics, for each scene. Nothing here but `score` waits for the device.

An occupancy metric counts a waypoint whose truth is not empty. The three with flow count one where the observed or the
occluded truth is not empty, there and at the waypoint before. The flow error is over cells whose true flow is not zero.
"""

from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torchmetrics import Metric

from jobs.occupancy_flow.raster.grids import Waypoints
from launcher import UserError

METRICS = (
    "vehicles_observed_auc",
    "vehicles_observed_iou",
    "vehicles_occluded_auc",
    "vehicles_occluded_iou",
    "vehicles_flow_epe",
    "vehicles_flow_warped_occupancy_auc",
    "vehicles_flow_warped_occupancy_iou",
)
# Each official count, and a metric whose waypoints it counts.
COUNTS = {
    "num_waypoints_with_observed_occupancy": METRICS.index("vehicles_observed_auc"),
    "num_waypoints_with_occluded_occupancy": METRICS.index("vehicles_occluded_auc"),
    "num_waypoints_with_flow": METRICS.index("vehicles_flow_epe"),
}
_INTERVALS = 99  # Between the official 100 thresholds.


def warp(origin: Tensor, flow: Tensor) -> Tensor:
    """Reads `origin` [..., H, W] bilinearly at each cell plus its `flow` [..., H, W, 2], with zeros outside the grid.

    Unlike `grid_sample`, it is exact for whole-cell flow, and its gradient for the flow is deterministic on CUDA.
    """
    height, width = origin.shape[-2:]
    padded, stride = functional.pad(origin.float(), (1, 2, 1, 2)).flatten(-2), width + 3
    dx, dy = flow.float().unbind(-1)
    x = (dx + torch.arange(1, width + 1, device=flow.device)).clamp(0, width + 1).flatten(-2)
    y = (dy + torch.arange(1, height + 1, device=flow.device)[:, None]).clamp(0, height + 1).flatten(-2)
    left, top = x.detach().floor(), y.detach().floor()
    corner = (top * stride + left).nan_to_num().long()  # NaN flow gives NaN, not a bad index.
    top_left, top_right, bottom_left, bottom_right = (
        padded[..., offset:].gather(-1, corner) for offset in (0, 1, stride, stride + 1)
    )
    across = x - left
    return top_left.lerp(top_right, across).lerp(bottom_left.lerp(bottom_right, across), y - top).view_as(origin)


def _ratio(numerator: Tensor, denominator: Tensor) -> Tensor:
    return torch.where(denominator == 0, 0, numerator / denominator)


def _auc(truth: Tensor, probability: Tensor) -> Tensor:
    """Keras's interpolated area under the precision-recall curve, over the last axis."""
    # The bins must be found in float32, as Keras finds them, or values on a threshold fall the other way.
    bins = (probability * _INTERVALS).ceil_().nan_to_num_().clamp_(1, _INTERVALS)
    slots = bins.add_(truth.ceil(), alpha=_INTERVALS + 1).long()
    histogram = truth.new_zeros(*truth.shape[:-1], 2 * (_INTERVALS + 1))
    histogram.scatter_add_(-1, slots, truth.new_ones(()).expand_as(truth))
    negatives, hits = histogram.double().unflatten(-1, (2, -1))[..., 1:].flip(-1).unbind(-2)
    # From the highest bin down: its own cells, and those of the bins above it.
    cells = negatives + hits
    hits_above, cells_above = hits.cumsum(-1) - hits, cells.cumsum(-1) - cells
    slope = _ratio(hits, cells)
    growth = torch.log1p(_ratio(cells, cells_above))
    return _ratio((slope * (hits + (hits_above - slope * cells_above) * growth)).sum(-1), hits.sum(-1))


def _auc_and_iou(truth: Tensor, probability: Tensor) -> list[Tensor]:
    truth, probability = truth.flatten(-2), probability.flatten(-2)
    overlap = (truth * probability).sum(-1)
    iou = _ratio(overlap, truth.sum(-1) + probability.sum(-1) - overlap)
    return [torch.where(iou.isnan(), torch.nan, _auc(truth, probability)), iou]


def _end_point_error(truth: Tensor, flow: Tensor) -> Tensor:
    moving = torch.maximum(*truth.abs().unbind(-1)).sign_()
    error = torch.hypot(*(truth - flow).unbind(-1))
    return _ratio((error * moving).sum(-1).double().sum(-1), moving.sum((-2, -1)))


def _with_previous(occupied: Tensor) -> Tensor:
    return occupied & functional.pad(occupied[..., :-1], (1, 0), value=True)


@torch.no_grad()
def waypoint_scores(truth: Waypoints, prediction: Waypoints) -> tuple[Tensor, Tensor]:
    """[..., K, 7] float32 values, in the order of `METRICS`, and the mask of those that count. The others are 0."""
    true_observed, true_occluded, true_flow, origin = (grid.float() for grid in truth)
    observed, occluded, flow = (grid.float() for grid in prediction[:3])
    warped = (observed + occluded).clamp_(0, 1) * warp(origin, flow)
    values = [
        *_auc_and_iou(true_observed, observed),
        *_auc_and_iou(true_occluded, occluded),
        _end_point_error(true_flow, flow),
        *_auc_and_iou((true_observed + true_occluded).clamp_(0, 1), warped),
    ]
    has_observed, has_occluded = (grid.amax((-2, -1)) > 0 for grid in (true_observed, true_occluded))
    has_flow = _with_previous(has_observed) | _with_previous(has_occluded)
    counted = torch.stack(2 * [has_observed] + 2 * [has_occluded] + 3 * [has_flow], dim=-1)
    return torch.where(counted, torch.stack([value.float() for value in values], dim=-1), 0), counted


def scene_scores(values: Tensor, counted: Tensor) -> tuple[Tensor, Tensor]:
    """[..., 7] means over the waypoints that count, and whether any did."""
    # Added one by one in float32, as the official code adds them: the order shows in the last digit of a large error.
    return _ratio(reduce(torch.add, values.unbind(-2)), counted.sum(-2)), counted.any(-2)


def _checked(name: str, grid: Any, shape: tuple[int, ...], device: torch.device) -> Tensor:
    if grid is None:
        raise UserError(f"{name} is missing. Take the truth from ground_truth(), and pass it first.")
    tensor = (
        grid.to(device)
        if isinstance(grid, Tensor)
        else torch.as_tensor(np.require(grid, None, ["C", "W"]), device=device)
    )
    if tensor.shape != shape:
        raise UserError(f"{name} has the shape {list(tensor.shape)}. It must be {list(shape)}.")
    low, high = (bound.item() for bound in tensor.float().aminmax())
    if not np.isfinite([low, high]).all():
        raise UserError(f"{name} holds NaN or infinity. It must be finite.")
    if len(shape) == 3 and (low < -1e-3 or high > 1 + 1e-3):
        raise UserError(f"{name} runs from {low:.3g} to {high:.3g}. Pass probabilities from 0 to 1, not logits.")
    return tensor


def score(truth: Waypoints, prediction: Waypoints) -> dict[str, float]:
    """One scene's seven metrics and three waypoint counts, under the field names of `OccupancyFlowMetrics`."""
    shape = tuple(np.shape(truth.observed))
    if len(shape) != 3:
        raise UserError(f"truth.observed has the shape {list(shape)}. Pass one scene, as [waypoints, height, width].")
    device = prediction.observed.device if isinstance(prediction.observed, Tensor) else torch.device("cpu")
    shapes = {"observed": shape, "occluded": shape, "flow": (*shape, 2), "flow_origin": shape}

    def checked(role: str, grids: tuple[Any, ...]) -> Waypoints:
        return Waypoints(*(_checked(f"{role}.{n}", g, shapes[n], device) for n, g in zip(shapes, grids, strict=False)))

    values, counted = waypoint_scores(checked("truth", truth), checked("prediction", prediction[:3]))
    means, _ = scene_scores(values, counted)
    counts = {name: int(counted[:, column].sum()) for name, column in COUNTS.items()}
    return dict(zip(METRICS, means.tolist(), strict=True)) | counts


class OccupancyFlowMetric(Metric):
    """The mean of `score` over scenes. A scene is left out of a metric if none of its waypoints counts for it."""

    full_state_update = False
    is_differentiable = False
    totals: Tensor
    scenes: Tensor

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("totals", torch.zeros(len(METRICS), dtype=torch.float64), dist_reduce_fx="sum")
        self.add_state("scenes", torch.zeros(len(METRICS), dtype=torch.int64), dist_reduce_fx="sum")

    def update(self, truth: Waypoints, prediction: Waypoints) -> None:
        """Adds a batch of scenes: tensors [B, K, H, W] on the metric's device."""
        means, counted = scene_scores(*waypoint_scores(truth, prediction))
        self.totals += means.view(-1, len(METRICS)).sum(0, dtype=torch.float64)
        self.scenes += counted.view(-1, len(METRICS)).sum(0)

    def compute(self) -> dict[str, Tensor]:
        return dict(zip(METRICS, _ratio(self.totals, self.scenes), strict=True))
