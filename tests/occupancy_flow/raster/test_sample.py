import numpy as np
import pytest

from jobs.occupancy_flow import task_config
from jobs.occupancy_flow.raster.actors import select_actors
from jobs.occupancy_flow.raster.roadmap import draw_map
from jobs.occupancy_flow.raster.sample import make_sample
from jobs.occupancy_flow.raster.view import EgoView
from jobs.occupancy_flow.womd.scene import Road
from tests.occupancy_flow.helpers import SMALL, scene, straight_scene, without_future

ALWAYS = range(91)


def picture(**parts):
    return draw_map(EgoView(straight_scene(**parts), task_config())).transpose(1, 2, 0)


def test_the_inputs_know_nothing_of_the_future():
    inputs, sample = make_sample(without_future(scene()), SMALL), make_sample(scene(), SMALL)
    np.testing.assert_equal(inputs, {key: sample[key] for key in inputs})


def test_actors_are_in_the_egos_frame_and_nearest_first():
    agents = [
        (3, 30, 0, 0, 2, range(5, 91)),  # A cyclist ahead, who crosses to the left.
        (2, 0, -5, 0, 0, ALWAYS),
        (1, 75, 0, -5, 0, ALWAYS),  # Off the grid and closing in.
        (1, 75, 9, 5, 0, ALWAYS),  # Leaving.
        (1, 120, 0, -5, 0, ALWAYS),  # Too far.
        (1, 3, 3, 0, 0, range(11, 91)),  # Not seen yet.
    ]
    actors, valid = select_actors(EgoView(straight_scene(*agents), task_config()))
    assert np.flatnonzero(valid.any(axis=1)).tolist() == [0, 1, 2, 48]
    expected = [[0, 0, 0, 0, 1, 0, 0], [5, 0, 0, 0, 0, 1, 0], [0, 30, -2, 0, 0, 0, 1], [0, 75, 0, -5, 1, 0, 0]]
    np.testing.assert_allclose(np.delete(actors[[0, 1, 2, 48], -1], 4, axis=1), expected, atol=1e-4)
    np.testing.assert_allclose(np.exp(1j * actors[[0, 2, 48], -1, 4]), [1j, -1, -1j], atol=1e-6)
    assert valid[0].all()
    assert valid[2].tolist() == [False] * 5 + [True] * 6
    assert not actors[~valid].any()


def test_a_crowd_is_cut_to_the_nearest():
    crowd = straight_scene(*((2, 55 - place, 0, 0, 0, ALWAYS) for place in range(55)))
    actors, valid = select_actors(EgoView(crowd, task_config()))
    np.testing.assert_allclose(actors[:48, -1, 1], range(48), atol=1e-4)
    assert not valid[48:].any()


def test_each_light_is_drawn_at_its_own_place():
    drawn = picture(lights=[(4, 10, 0), (6, 10, -10), (5, 20, 0), (0, 30, 0), (4, 1e6, 0)])
    assert [drawn[cell].tolist() for cell in ((160, 128), (160, 160), (128, 128))] == [
        [255, 0, 128],
        [0, 255, 0],
        [255, 190, 80],
    ]
    rows, columns = np.nonzero(drawn[..., 1] * (drawn[..., 0] == 0))
    assert (rows.mean(), columns.mean()) == pytest.approx((160, 160), abs=0.4)
    assert 3 * 60 < drawn.any(axis=-1).sum() < 3 * 100


@pytest.mark.parametrize("kind", Road)
def test_every_kind_of_feature_is_drawn(kind):
    assert picture(road=[(kind, [(0, 0), (20, 0), (20, 10), (0, 10)])]).any()


def test_a_feature_is_drawn_even_if_all_its_points_are_off_the_grid():
    assert picture(road=[(Road.SOLID_WHITE, [(-500, 0), (500, 0)])])[:, 128].all()
    assert picture(road=[(Road.CROSSWALK, [(-99, -99), (99, -99), (99, 99), (-99, 99)])])[..., 2].all()


def test_the_map_does_not_depend_on_the_spacing_of_points():
    fine, coarse = (
        picture(road=[(Road.BROKEN_WHITE, [(x, 3) for x in np.arange(0, 40.1, step)])]) for step in (0.5, 1)
    )
    assert 0 < fine[64:192, 118].any(axis=-1).mean() < 0.9
    assert abs(fine.astype(int) - coarse).sum() < 0.02 * fine.sum()


def test_unknown_types_and_single_points_are_left_out():
    assert not picture(road=[(4, [(0, 0), (9, 0)]), (99, [(0, 0), (9, 0)]), (2, [(1, 1)]), (18, [(1, 1)])]).any()


def test_the_real_map_is_close_to_strajnets(womd, real_scene):
    theirs = np.load(womd / "reference" / "legacy_sample.npz")["map_image"]
    ours = make_sample(real_scene, task_config())["map"].transpose(1, 2, 0)
    assert abs(ours.astype(int) - theirs).mean() < 16
