import numpy as np
import pytest
import torch
from PIL import Image

from jobs.occupancy_flow import Waypoints
from jobs.occupancy_flow.pictures import draw, flow_colours, save_picture
from launcher import UserError

ROAD = np.zeros((3, 256, 256))
PANEL = 260


@pytest.fixture
def truth():
    observed, occluded, flow = np.zeros((3, 256, 256)), np.zeros((3, 256, 256)), np.zeros((3, 256, 256, 2))
    observed[2, 100, 50], occluded[2, 200, 50], flow[2, 100, 50] = 1, 1, (-40, 0)
    return Waypoints(observed, occluded, flow)


def test_flow_is_coloured_by_the_direction_of_travel():
    still, right, left, up = flow_colours(np.array([[0, 0], [-9, 0], [9, 0], [0, 9.0]]), full_speed=9)
    np.testing.assert_allclose([still, right, left, up], [[1, 1, 1], [1, 0, 0], [0, 1, 1], [0.5, 1, 0]], atol=1e-6)


def test_a_sheet_has_a_row_for_each_view_and_ends_at_the_last_waypoint(truth):
    prediction = Waypoints(*(torch.tensor(grid).bfloat16() / 2 for grid in truth[:3]))
    sheet = draw(ROAD, truth, prediction, columns=2)
    assert (sheet.shape, sheet.dtype) == ((4 * PANEL, 2 * PANEL, 3), np.uint8)
    last = sheet[:, PANEL + 2 :].reshape(4, PANEL, -1, 3)[:, 2:]
    assert last[0, [100, 200], 50].tolist() == [[89, 204, 255], [255, 115, 38]]
    assert last[1, 100, 50].tolist() == [255, 0, 0]
    assert last[2, 100, 50].tolist() == [45, 102, 128]


def test_without_truth_or_prediction_the_map_is_drawn():
    assert draw(ROAD + 0.5, None, None, columns=4)[100, 100].tolist() == [128] * 3


def test_a_gif_has_a_frame_for_each_waypoint(tmp_path, truth):
    save_picture(tmp_path / "scene.gif", ROAD, truth, None)
    with Image.open(tmp_path / "scene.gif") as gif:
        assert (gif.n_frames, gif.size) == (3, (2 * PANEL, PANEL))
    with pytest.raises(UserError, match=r"\.png or \.gif"):
        save_picture(tmp_path / "scene.pdf", ROAD, truth, None)
