import numpy as np
import pytest

from jobs.occupancy_flow import ground_truth
from launcher import UserError
from tests.occupancy_flow.helpers import scene, straight_scene


def test_forward_is_up_and_flow_points_back():
    truth = ground_truth(straight_scene((1, 10, -10, 5, 0, range(91))))  # Ahead, to the right, and driving on.
    cell = 0, 192 - 48, 128 + 32
    assert truth.observed[cell] == 1
    assert truth.flow[cell].tolist() == [0, 16]
    assert truth.flow_origin[0, 192 - 32, 128 + 32] == 1
    assert not truth.occluded.any()


def test_an_agent_is_observed_if_it_was_seen_within_the_configs_past():
    glimpsed = straight_scene((1, 10, 0, 0, 0, [2, *range(15, 91)]))
    assert not ground_truth(glimpsed).occluded.any()
    assert ground_truth(glimpsed, "num_past_steps: 7 num_waypoints: 10").occluded[:, 192 - 32, 128].all()


def test_a_shorter_horizon_is_the_start_of_a_longer_one():
    for short, long in zip(
        ground_truth(scene(), "num_future_steps: 30 num_waypoints: 3"), ground_truth(scene()), strict=True
    ):
        assert np.array_equal(short, long[:3])


@pytest.mark.parametrize("config", ["num_past_steps: 11", "num_future_steps: 88"])
def test_a_horizon_beyond_the_data_is_refused(config):
    with pytest.raises(UserError, match="has 10 past and 80 future steps"):
        ground_truth(scene(), config)


def test_an_unknown_class_is_refused():
    with pytest.raises(UserError, match="vehicles, pedestrians, cyclists"):
        ground_truth(scene(), agents="cars")


def test_a_parked_vehicle_counts_in_the_mean_flow_of_a_cell_that_it_shares():
    def flow(*others):
        passing = (1, 20, 10, 5, 0, range(91))
        return ground_truth(straight_scene(passing, *others), "pixels_per_meter: 0.8").flow[0, ..., 1]

    alone, beside = flow(), flow((1, 25, 12.05, 0, 0, range(91)))
    assert set(np.unique(alone)) == {0, 4}
    assert np.array_equal(beside > 0, alone > 0)
    assert 0 < beside[alone > 0].min() < 3
