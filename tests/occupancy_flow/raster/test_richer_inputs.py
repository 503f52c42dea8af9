from dataclasses import replace

import numpy as np
import pytest

from jobs.occupancy_flow import read_scenes
from jobs.occupancy_flow.raster.sample import INPUTS, make_sample
from jobs.occupancy_flow.simulate import write_scenes
from jobs.occupancy_flow.task import TaskConfig
from jobs.occupancy_flow.womd.scene import LightLog, Road
from tests.occupancy_flow.helpers import SMALL, scene, straight_scene, without_future

ALWAYS = range(91)


def table(name, found):
    """The valid rows."""
    sample = make_sample(found, SMALL, [name.removeprefix("true_")])
    valid = sample[f"{name}_valid"]
    return sample[name][valid.reshape(len(valid), -1).any(1)]


def test_no_input_knows_the_future():
    original = next(each for each in map(scene, range(8)) if len(each.lights.state))
    past_lights = LightLog(*(values[original.light_log.step <= 10] for values in original.light_log))
    inputs = make_sample(replace(without_future(original), light_log=past_lights), SMALL, INPUTS)
    sample = make_sample(original, SMALL, INPUTS)
    assert inputs["lights"].any()
    np.testing.assert_equal(inputs, {key: value for key, value in sample.items() if not key.startswith("true_")})


def test_a_record_keeps_every_input(tmp_path):
    scenes = [scene(number) for number in range(3)]
    for found, original in zip(read_scenes(write_scenes(tmp_path / "scenes", scenes)), scenes, strict=True):
        np.testing.assert_equal(make_sample(found, SMALL, INPUTS), make_sample(original, SMALL, INPUTS))


def test_agents_have_their_sizes_and_their_futures_in_the_same_rows():
    hidden, unseen = (1, 0, 9, 0, 0, range(5)), (1, 3, 3, 0, 0, range(11, 91))
    found = straight_scene((1, 30, 0, 2, 0, range(35)), (2, 0, -5, 0, 0, ALWAYS), hidden, unseen)
    agents = table("agents", found)
    up = np.pi / 2
    expected = [
        [0, 0, 0, 0, up, 4, 2, 1, 0, 0],
        [5, 0, 0, 0, up, 4, 2, 0, 1, 0],
        [0] * 10,
        [0, 30, 0, 2, up, 4, 2, 1, 0, 0],
    ]
    np.testing.assert_allclose(agents[:, -1], expected, atol=1e-4)
    np.testing.assert_allclose(agents[2, 4, :2], [-9, 0], atol=1e-4)
    np.testing.assert_array_equal(table("boxes", found), agents[[0, 3], -1, :7])
    sample = make_sample(found, SMALL, ["agents"])
    assert sample["true_agents_valid"].sum(1)[:5].tolist() == [3, 3, 0, 2, 0]
    np.testing.assert_allclose(sample["true_agents"][3], [[0, 32, up], [0, 34, up], [0, 0, 0]], atol=1e-4)


@pytest.mark.parametrize("spacing", [0.5, 1, 7])
def test_lanes_have_a_point_every_3_m_with_the_direction_and_the_turn_ahead(spacing):
    steps = np.arange(0, 28.1, spacing)
    left_turn = [(x, 0) for x in steps] + [(28, y) for y in steps[1:]]
    road = [(Road.SURFACE_STREET, left_turn), (Road.BOUNDARY, [(0, 3), (9, 3)]), (Road.BIKE_LANE, [(9, -4), (0, -4)])]
    lanes = table("lanes", straight_scene(road=road))
    street, bikes = lanes[lanes[:, 5] == 0], lanes[lanes[:, 5] == 1]
    before = street[street[:, 3] > 0.9]
    before = before[before[:, 1].argsort()]
    np.testing.assert_allclose(before[:, 1], range(0, 28, 3), atol=1e-3)
    np.testing.assert_allclose(before[:, 4], [0] * 5 + [np.pi / 2] * 5, atol=1e-3)
    assert len(street) == 19
    np.testing.assert_allclose(bikes[:, [0, 2, 3, 4]], [[4, 0, -1, 0]] * 3, atol=1e-3)


def test_a_light_keeps_its_row_through_the_past_steps():
    # One turns from go to stop. The other comes into sight late, and is then listed first.
    rows = [(step, 110, 200, 6 if step < 4 else 4) for step in range(20)] + [(step, 100, 190, 5) for step in (9, 10)]
    step, x, y, state = np.array(sorted(rows)).T
    found = replace(straight_scene(), light_log=LightLog(np.float32([x, y]).T, state, step))
    near, late = table("lights", found)
    np.testing.assert_allclose(near, [[0, 10, 0, 0, 1]] * 4 + [[0, 10, 1, 0, 0]] * 7, atol=1e-4)
    np.testing.assert_allclose(late, [[0] * 5] * 9 + [[10, 0, 0, 1, 0]] * 2, atol=1e-4)


@pytest.mark.parametrize(
    ("config", "cut"), [(SMALL, np.s_[:, 18:54, 13:40]), (TaskConfig(), np.s_[:, 128:384, 128:384])]
)
def test_the_wide_map_has_the_map_in_its_middle_and_more_around_it(config, cut):
    sample = make_sample(scene(), config, ["map", "wide_map"])
    middle = sample["wide_map"][cut]
    assert abs(middle.astype(int) - sample["map"]).mean() < 0.1 * sample["map"].mean()
    assert sample["wide_map"].sum() > 1.3 * middle.sum()


def test_each_past_step_has_its_own_flow():
    config = replace(SMALL, pixels_per_meter=1.0)
    found = straight_scene((1, 5.2, 8.2, 20, 0, range(3, 91)))
    flows = make_sample(found, config, ["step_flow"])["step_flow"]
    assert not flows[:3].any() and not flows[..., 0].any()
    assert set(np.unique(flows[3:, ..., 1])) == {0, 2}
    assert [np.nonzero(flow)[0].min() for flow in flows[3:]] == list(range(49, 36, -2))


def test_an_empty_map_gives_empty_tables():
    assert [len(table(name, straight_scene())) for name in ("lanes", "lights", "stop_signs")] == [0, 0, 0]


def test_real_vehicles_drive_the_way_that_their_lanes_point(womd):
    for found in read_scenes(womd):
        lanes, boxes = table("lanes", found), table("boxes", found)
        moving = boxes[np.hypot(boxes[:, 2], boxes[:, 3]) > 2]
        distance = np.linalg.norm(moving[:, None, :2] - lanes[:, :2], axis=-1)
        directions = lanes[distance.argmin(1), 2:4]
        along = (directions * moving[:, 2:4]).sum(1) / np.hypot(moving[:, 2], moving[:, 3])
        assert np.median(along[distance.min(1) < 2]) > 0.9
