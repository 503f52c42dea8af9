"""A case is a scene, a task config and a prediction, in an .npz file to which the official code adds its results."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jobs.occupancy_flow import Waypoints, ground_truth, score
from jobs.occupancy_flow.womd.scene import AGENT_TYPES, Scene

METRIC_TOLERANCE = 1e-5
# Cumulative flow is a float32 sum over steps, which TensorFlow adds in another order.
FLOW_TOLERANCE = 1e-4


class Comparison(NamedTuple):
    nonzero: int
    different: int
    metric_error: float


def make_case(scene: Scene, config: str, seed: int) -> dict[str, np.ndarray]:
    """The prediction is the truth, shifted and with noise. Every other one is quantised, as a submission is."""
    truth, rng = ground_truth(scene, config), np.random.default_rng(seed)
    observed, occluded = (
        (0.35 * grid + 0.35 * np.roll(grid, 1, axis=-1) + 0.5 * rng.random(grid.shape) ** 6).clip(0, 1)
        for grid in truth[:2]
    )
    flow = truth.flow + rng.normal(0, 1.5, truth.flow.shape)
    if seed % 2:
        observed, occluded, flow = np.rint(observed * 255) / 255, np.rint(occluded * 255) / 255, np.rint(flow)
    grids = {"observed": observed, "occluded": occluded, "flow": flow}
    return {"config": np.array(config)} | {
        f"prediction/{name}": grid.astype(np.float32) for name, grid in grids.items()
    }


def compare(scene: Scene, case: Mapping[str, np.ndarray]) -> Comparison:
    """Our grids of all three classes, and our metrics on the official truth, against the official ones."""
    nonzero = different = 0
    for agents in AGENT_TYPES:
        for name, ours in ground_truth(scene, str(case["config"]), agents)._asdict().items():
            theirs = case[f"{agents}/{name}"]
            assert ours.shape == theirs.shape, f"{agents}/{name}: {ours.shape} instead of {theirs.shape}"
            nonzero += np.count_nonzero(theirs)
            different += np.count_nonzero(~(abs(ours - theirs) <= FLOW_TOLERANCE))
    truth = Waypoints(*(case[f"vehicles/{name}"] for name in Waypoints._fields))
    metrics = score(truth, Waypoints(*(case[f"prediction/{name}"] for name in Waypoints._fields[:3])))
    errors = [abs(metrics[key.removeprefix("metrics/")] - case[key]) for key in case if key.startswith("metrics/")]
    return Comparison(int(nonzero), int(different), float(np.max(errors)))
