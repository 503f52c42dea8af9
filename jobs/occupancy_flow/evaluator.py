"""What validation reports."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from jobs.occupancy_flow.baselines import constant_velocity, standing_still
from jobs.occupancy_flow.batch import expand_present, expand_truth
from jobs.occupancy_flow.metrics import METRICS, scene_scores, waypoint_scores
from jobs.occupancy_flow.task import TaskConfig
from launcher import Output

BY_WAYPOINT = ("vehicles_observed_auc", "vehicles_flow_epe")
_PREDICTORS = ("model", "constant_velocity", "baseline")


class Evaluator(Metric):
    """The seven metrics of the model, of `constant_velocity` and, as `baseline`, of no vehicle moving.

    The first two also get two of the metrics for each waypoint, under `waypoint_1` and so on.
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
        truth, config = expand_truth(batch), self.config
        moving = constant_velocity(batch["boxes"], batch["boxes_valid"], config)
        still = standing_still(expand_present(batch, config), config)
        for index, prediction in enumerate([output.predictions, moving, still]):
            by_waypoint = waypoint_scores(truth, prediction)
            by_scene = scene_scores(*by_waypoint)
            for state, whole, each in zip((self.totals, self.counts), by_scene, by_waypoint, strict=True):
                state[index] += torch.cat([whole[:, None], each], 1).sum(0, dtype=torch.float64)

    def compute(self) -> dict[str, Any]:
        results: dict[str, dict[str, Any]] = {}
        for predictor, (whole, *waypoints) in zip(_PREDICTORS, self.totals / self.counts.clamp(min=1), strict=True):
            results[predictor] = dict(zip(METRICS, whole, strict=True))
            if predictor != "baseline":
                for number, values in enumerate(waypoints, 1):
                    results[predictor][f"waypoint_{number}"] = {
                        name: values[METRICS.index(name)] for name in BY_WAYPOINT
                    }
        return results.pop("model") | results
