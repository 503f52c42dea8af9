from dataclasses import replace

import numpy as np
import pytest

from jobs.occupancy_flow import ground_truth, task_config
from jobs.occupancy_flow.data.augment import AugmentParams, augmented, flipped, known_waypoints, started_at
from jobs.occupancy_flow.data.dataset import SceneDataset
from jobs.occupancy_flow.raster.sample import INPUTS, make_sample
from jobs.occupancy_flow.womd.scene import Viewpoint
from tests.occupancy_flow.helpers import SMALL, scene, straight_scene, write_numbered

# The ego is in the very middle, so a quarter turn or a flip takes cells to cells.
SQUARE = task_config(
    "grid_height_cells: 41 grid_width_cells: 41 sdc_y_in_grid: 20 sdc_x_in_grid: 20 pixels_per_meter: 0.5 "
    "num_future_steps: 30 num_waypoints: 3 agent_points_per_side_length: 6 agent_points_per_side_width: 3"
)
EVERYTHING = AugmentParams(flip=0.5, other_ego=0.5, other_start=0.5, turn_degrees=180.0, shift_meters=5.0)
ALWAYS = range(91)


def assert_same_grids(found, expected):
    """A point on the edge of a cell may round the other way."""
    assert np.count_nonzero(expected) > 50
    assert np.count_nonzero(abs(found - expected) > 1e-4) <= 0.05 * np.count_nonzero(expected)


def test_the_flow_turns_with_the_scene():
    plain, turned = (ground_truth(replace(scene(), viewpoint=Viewpoint(turn=a)), SQUARE) for a in (0, np.pi / 2))
    assert_same_grids(turned.observed, np.rot90(plain.observed, axes=(1, 2)))
    dx, dy = np.moveaxis(np.rot90(plain.flow, axes=(1, 2)), -1, 0)
    assert_same_grids(turned.flow, np.stack([dy, -dx], -1))


def test_the_flow_flips_with_the_scene():
    plain, mirrored = ground_truth(scene(), SQUARE), ground_truth(flipped(scene()), SQUARE)
    assert_same_grids(mirrored.observed, plain.observed[:, :, ::-1])
    assert_same_grids(mirrored.flow, plain.flow[:, :, ::-1] * [-1, 1])


def test_a_shift_moves_the_grids_and_not_the_flow():
    original = straight_scene((1, 4.3, 6.3, 3, -1, ALWAYS))
    plain, shifted = (ground_truth(replace(original, viewpoint=Viewpoint(x=x)), SQUARE) for x in (0, 4))
    assert plain.flow.any()
    np.testing.assert_array_equal(shifted.flow, np.roll(plain.flow, 2, axis=1))  # 4 m ahead are two rows.


@pytest.mark.parametrize("seed", range(12))
def test_every_input_and_the_truth_change_together(seed):
    """Two vehicles drive along one lane, which has a light and a stop sign on it, however the scene is then seen."""
    lane = [(x, x / 2) for x in range(-40, 41)]
    original = straight_scene(
        (1, -12, -6, 2, 1, ALWAYS), (1, 6, 3, 2, 1, ALWAYS), road=[(2, lane), (17, [(8, 4)])], lights=[(6, -4, -2)]
    )
    config = replace(SQUARE, grid_height_cells=161, grid_width_cells=161, sdc_y_in_grid=80, sdc_x_in_grid=80)
    config = replace(config, pixels_per_meter=2.0, agent_points_per_side_length=24, agent_points_per_side_width=12)
    sample = make_sample(augmented(original, config, EVERYTHING, np.random.default_rng(seed)), config, INPUTS)

    moving = np.flatnonzero(sample["agents"][:, -1, 2:4].any(-1))
    x, y, vx, vy, yaw = sample["agents"][moving[0], -1, :5]
    heading = np.array([vx, vy]) / np.sqrt(5)
    np.testing.assert_allclose([np.cos(yaw), np.sin(yaw)], heading, atol=1e-4)
    lanes = sample["lanes"][sample["lanes_valid"]]
    np.testing.assert_allclose(lanes[:, 2:4] - heading, 0, atol=1e-3)
    on_lane = np.vstack([lanes[:, :2], sample["lights"][0, :, :2], sample["stop_signs"][:1]])
    np.testing.assert_allclose((on_lane - [x, y]) @ [heading[1], -heading[0]], 0, atol=1e-2)
    np.testing.assert_allclose(sample["true_agents"][moving[0], 0, :2], [x + vx, y + vy], atol=1e-3)

    column, row = round(80 + 2 * x), round(80 - 2 * y)
    assert sample["map"][:, row, column].any()
    assert np.unpackbits(sample["history"][0, -1], axis=-1)[row + 80, column + 80]
    for flow, cells_per_speed in [(sample["flow"], 2), (sample["step_flow"].mean(0), 0.2), (sample["true_flow"][0], 2)]:
        direction = flow.sum((0, 1)) / np.linalg.norm(flow.sum((0, 1)))
        np.testing.assert_allclose(direction, heading * [-1, 1], atol=0.15)
        assert abs(flow).max() < np.sqrt(5) * cells_per_speed + 1


def test_another_ego_is_a_vehicle_nearby():
    others = [(1, 9, 0, 0, 3, ALWAYS), (2, 5, 0, 0, 0, ALWAYS), (1, 90, 0, 0, 0, ALWAYS), (1, 5, 5, 0, 0, range(5))]
    for seed in range(5):
        changed = augmented(straight_scene(*others), SMALL, AugmentParams(other_ego=1.0), np.random.default_rng(seed))
        agents = make_sample(changed, SMALL, ["agents"])["agents"]
        np.testing.assert_allclose(agents[0, -1, :4], [0, 0, 0, 3], atol=1e-5)


def test_a_late_start_has_its_own_lights_and_knows_which_waypoints_were_recorded():
    original = next(
        each for each in map(scene, range(8)) if len(set(each.light_log.state[:: len(each.lights.xy) or 1])) > 1
    )
    late = started_at(original, 65, SMALL)
    np.testing.assert_equal(late.lights, original.light_log.at(65))
    assert known_waypoints(late, SMALL).tolist() == [True, True, False]
    truth, shorter = ground_truth(late, SMALL), replace(SMALL, num_future_steps=20, num_waypoints=2)
    np.testing.assert_array_equal(truth.flow[:2], ground_truth(replace(original, current=65), shorter).flow)
    assert truth.observed.any((1, 2)).tolist() == [True, True, False]


def test_a_sample_follows_from_the_seed_alone(tmp_path):
    dataset = SceneDataset(write_numbered(tmp_path / "scene", [0]), SMALL, inputs=INPUTS, augment=EVERYTHING)

    def sample(seed):
        np.random.seed(seed)
        return dataset[0]

    first, second, again = sample(1), sample(2), sample(1)
    np.testing.assert_equal(again, first)
    assert not np.array_equal(second["agents"], first["agents"])
    assert not dataset.deterministic  # Or the launcher would not seed it.


def test_with_no_chances_nothing_changes():
    same = augmented(scene(), SMALL, AugmentParams(), np.random.default_rng(0))
    np.testing.assert_equal(make_sample(same, SMALL, INPUTS), make_sample(scene(), SMALL, INPUTS))
