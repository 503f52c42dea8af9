"""Against the results of Waymo's own code for a simulated scene and, where it is at hand, a real one."""

import json

import numpy as np
import pytest

from conformance.cases import METRIC_TOLERANCE, compare
from jobs.occupancy_flow import Waypoints, ground_truth, read_scenes, score, task_config
from jobs.occupancy_flow.raster.sample import make_sample
from tests.occupancy_flow.helpers import FIXTURES

OFFICIAL = FIXTURES / "official"
METRIC_CASES = "perfect copy_present blurred_noisy all_zero no_occluded empty_truth flow_off_grid on_thresholds gaps"


@pytest.mark.parametrize("name", ["plain", "cumulative", "world-yaw", "one-point-wide"])
def test_stored_official_results(name):
    case = dict(np.load(OFFICIAL / f"{name}.npz"))
    result = compare(next(read_scenes(OFFICIAL / "example.tfrecord.gz")), case)
    assert all(case[f"{agents}/flow"].any() for agents in ("vehicles", "pedestrians", "cyclists"))
    assert result.different == 0
    assert result.metric_error <= METRIC_TOLERANCE


def test_the_real_truth_is_identical(womd, real_scene):
    official = np.load(womd / "reference" / "truth_challenge.npz")
    for name, grid in ground_truth(real_scene, task_config("num_waypoints: 8"))._asdict().items():
        np.testing.assert_array_equal(grid, official[name])


def test_the_real_history_is_identical(womd, real_scene):
    official, sample = np.load(womd / "reference" / "history_512.npz"), make_sample(real_scene, task_config())
    vehicles, others = np.unpackbits(sample["history"], axis=-1)
    assert np.array_equal(vehicles, official["vehicles_occupancy"])
    assert np.array_equal(others, official["pedestrians_occupancy"] | official["cyclists_occupancy"])
    assert np.array_equal(sample["flow"], official["vehicles_flow"])


@pytest.mark.parametrize("name", METRIC_CASES.split())
def test_the_official_metric_cases(womd, name):
    case = np.load(womd / "reference" / f"metric_{name}.npz")
    expected = json.loads((womd / "reference" / "index.json").read_text())["files"][f"metric_{name}.npz"]["expected"]
    truth = Waypoints(*(case[f"true_{field}"] for field in Waypoints._fields))
    prediction = Waypoints(*(case[f"pred_{field}"] for field in Waypoints._fields[:3]))
    assert score(truth, prediction) == pytest.approx(expected, abs=METRIC_TOLERANCE, rel=0)
