"""What validation reports."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from jobs.occupancy_flow.baselines import constant_velocity, standing_still
from jobs.occupancy_flow.batch import expand
from jobs.occupancy_flow.metrics import METRICS, scene_scores, waypoint_scores
from jobs.occupancy_flow.task import TaskConfig
from launcher import Output

BY_WAYPOINT = ("vehicles_observed_auc", "vehicles_flow_epe")
_PREDICTORS = ("model", "constant_velocity", "baseline")


class Evaluator(Metric):
    """The seven metrics of the model, of `constant_velocity` and, as `baseline`, of no vehicle moving.

    The first two also get two of the metrics for each waypoint, as `vehicles_flow_epe_waypoint_1` and so on.
    """

    full_state_update = False
    totals: Tensor  # [predictors, 1 + K, 7]: over whole scenes, then at each waypoint
    counts: Tensor

    def __init__(self, config: TaskConfig) -> None:
        super().__init__()
        self.config = config
        for name in ("totals", "counts"):
            zeros = torch.zeros(len(_PREDICTORS), 1 + config.num_waypoints, len(METRICS), dtype=torch.float64)
            self.add_state(name, zeros, dist_reduce_fx="sum")

    def update(self, batch: Mapping[str, Any], output: Output) -> None:
        inputs = expand(batch)
        assert inputs.truth is not None
        predictions = {"model": output.predictions, "baseline": standing_still(inputs.present, self.config)}
        if "boxes" in batch:  # A subclass may bring validation data of its own.
            predictions["constant_velocity"] = constant_velocity(batch["boxes"], batch["boxes_valid"], self.config)
        for predictor, prediction in predictions.items():
            by_waypoint = waypoint_scores(inputs.truth, prediction)
            by_scene = scene_scores(*by_waypoint)
            for state, whole, each in zip((self.totals, self.counts), by_scene, by_waypoint, strict=True):
                state[_PREDICTORS.index(predictor)] += torch.cat([whole[:, None], each], 1).sum(0, dtype=torch.float64)

    def compute(self) -> dict[str, Any]:
        model, moving, still = self.totals / self.counts.clamp(min=1)
        results: dict[str, Any] = _overall(model) | _by_waypoint(model)
        if self.counts[_PREDICTORS.index("constant_velocity")].any():
            results["constant_velocity"] = _overall(moving) | _by_waypoint(moving)
        return results | {"baseline": _overall(still)}


def _overall(means: Tensor) -> dict[str, Tensor]:
    return dict(zip(METRICS, means[0], strict=True))


def _by_waypoint(means: Tensor) -> dict[str, Tensor]:
    return {
        f"{name}_waypoint_{number}": means[number, METRICS.index(name)]
        for name in BY_WAYPOINT
        for number in range(1, len(means))
    }
