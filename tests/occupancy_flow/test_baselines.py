from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

from jobs.occupancy_flow import ground_truth
from jobs.occupancy_flow.baselines import constant_velocity
from jobs.occupancy_flow.batch import expand_truth
from jobs.occupancy_flow.data.dataset import SceneDataset
from jobs.occupancy_flow.data.detect import open_source
from jobs.occupancy_flow.data.prepare import prepare
from jobs.occupancy_flow.evaluator import Evaluator
from jobs.occupancy_flow.job import VALIDATION_INPUTS
from jobs.occupancy_flow.raster.sample import make_sample
from launcher import Output
from tests.occupancy_flow.helpers import FIXTURES, SMALL, straight_scene, write_numbered

ALWAYS = range(91)
# One crosses, one leaves the grid and one enters it. No point falls on the edge of a cell.
TRAFFIC = [
    (1, 10.13, -9.37, 1.03, 6.11, ALWAYS),
    (1, 41.7, 5.3, 12.1, 0.07, ALWAYS),
    (1, 3.1, 44.3, 0.5, -9.13, ALWAYS),
]


def batch_of(*scenes, config=SMALL):
    return default_collate([make_sample(scene, config, VALIDATION_INPUTS) for scene in scenes])


@pytest.mark.parametrize("changes", [{}, {"agent_points_per_side_width": 1}, {"normalize_sdc_yaw": False}], ids=str)
def test_constant_velocity_is_the_truth_of_vehicles_that_keep_their_velocity(changes):
    config, scene = replace(SMALL, **changes), straight_scene(*TRAFFIC, (2, 20, 20, 1, 0, ALWAYS))
    batch = batch_of(scene, config=config)
    prediction, truth = constant_velocity(batch["boxes"], batch["boxes_valid"], config), ground_truth(scene, config)
    assert truth.flow.any((1, 2, 3)).all()
    for found, expected in zip(prediction[:3], truth, strict=False):
        np.testing.assert_allclose(found[0], expected, atol=1e-5)


def test_with_cumulative_waypoints_it_covers_the_steps_between():
    config, scene = replace(SMALL, cumulative_waypoints=True), straight_scene(*TRAFFIC)
    batch = batch_of(scene, config=config)
    prediction, truth = constant_velocity(batch["boxes"], batch["boxes_valid"], config), ground_truth(scene, config)
    np.testing.assert_array_equal(prediction.observed[0], truth.observed)
    assert abs(prediction.flow[0].numpy() - truth.flow).sum() < 0.1 * abs(truth.flow).sum()


def test_validation_scores_each_waypoint_for_the_model_and_for_constant_velocity():
    batch = batch_of(straight_scene(*TRAFFIC), straight_scene(*TRAFFIC[:1], (1, 25, -9, 0, 0, range(25))))
    truth, evaluator = expand_truth(batch), Evaluator(SMALL)
    too_far = torch.tensor([0.0, 1, 2])[:, None, None, None] * torch.tensor([3.0, 4])
    evaluator.update(batch, Output(predictions=truth._replace(flow=truth.flow + too_far)))
    result = evaluator.compute()

    def by_waypoint(scores, name):
        return [scores[f"{name}_waypoint_{number}"].item() for number in (1, 2, 3)]

    assert by_waypoint(result, "vehicles_flow_epe") == pytest.approx([0, 5, 10])
    assert result["vehicles_flow_epe"] == pytest.approx(5)
    assert by_waypoint(result, "vehicles_observed_auc") == pytest.approx([1, 1, 1])
    first, *later = by_waypoint(result["constant_velocity"], "vehicles_observed_auc")
    assert first == pytest.approx(1) and max(later) < 0.95  # It cannot know that a vehicle drops out of sight.
    assert result["constant_velocity"]["vehicles_flow_epe"] == pytest.approx(0, abs=1e-5)
    assert result["baseline"]["vehicles_flow_epe"] > 2


def test_prepared_scenes_keep_their_boxes_and_those_of_the_first_release_get_typical_ones(tmp_path, caplog):
    raw, released = write_numbered(tmp_path / "raw", [0]), FIXTURES / "prepared-1"
    prepare(open_source(raw), tmp_path / "prepared", SMALL, workers=1)
    np.testing.assert_equal(
        *(SceneDataset(path, SMALL, optional=["boxes"])[0] for path in (raw, tmp_path / "prepared"))
    )
    assert "no box sizes" not in caplog.text

    sample = SceneDataset(released, open_source(released).config, optional=["boxes"])[0]
    assert sample["boxes"][0, [0, 1, 5, 6]].tolist() == pytest.approx([0, 0, 4.7, 2.1])
    assert "no box sizes" in caplog.text
