import math

import pytest
import torch
from PIL import Image

from jobs.radiance_field import RadianceField
from jobs.radiance_field.blender import read_views
from jobs.radiance_field.procedural import procedural_views
from jobs.radiance_field.views import camera_rays
from launcher import UserError
from tests.support.scenes import write_split


@pytest.fixture(scope="module")
def views():
    return procedural_views("val", downscale=12)


@pytest.fixture
def scene(tmp_path, views):
    write_split(tmp_path, "train", views)
    return tmp_path


def test_cameras_follow_blenders_axes():
    pose = torch.tensor([[0.0, 0, 1, 4], [1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 0, 1]])  # On +x, with +z up.
    origin, direction = camera_rays(pose, math.pi / 2, (2, 4), torch.tensor([0]))
    assert origin.tolist() == [[4, 0, 0]]
    torch.testing.assert_close(direction[0] / -direction[0, 0], torch.tensor([-1, -0.75, 0.25]))


@pytest.mark.parametrize("suffix", ["", ".png"])
def test_a_scene_is_read_as_it_was_written(tmp_path, views, suffix):
    write_split(tmp_path, "train", views, suffix)
    torch.testing.assert_close(vars(read_views(tmp_path, "train")), vars(views))
    assert read_views(tmp_path, "train", downscale=2).size == (4, 4)


def test_transforms_may_come_from_windows(scene, views):
    file = scene / "transforms_train.json"
    file.write_text(text := file.read_text(), encoding="utf-8-sig")
    torch.testing.assert_close(read_views(scene, "train").poses, views.poses)
    file.write_text(text, encoding="utf-16")
    with pytest.raises(UserError, match=r"transforms_train\.json is not UTF-8"):
        read_views(scene, "train")


def test_transparency_becomes_white(scene):
    Image.new("RGBA", (8, 8), (0, 0, 255, 51)).save(scene / "train/r_0.png")
    assert read_views(scene, "train").images[0, 0, 0].tolist() == [204, 204, 255]


@pytest.mark.parametrize("split", ["val", "test", None])
def test_validation_uses_the_held_out_split_if_there_is_one(scene, views, split):
    if split:
        write_split(scene, split, views)
    data = RadianceField(RadianceField.Params(scene=scene)).val_data()
    assert {name: len(dataset) for name, dataset in data.items()} == ({"unseen": 6} if split else {})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "No such file"),
        ("{", "Invalid JSON"),
        ('{"frames": []}', "camera_angle_x"),
        ('{"camera_angle_x": 1, "frames": []}', "frames"),
        ('{"camera_angle_x": 1, "frames": [{"file_path": "a", "transform_matrix": [[1]]}]}', "frames.0.transform_m"),
    ],
)
def test_bad_transforms_are_found_before_submission(tmp_path, text, message):
    if text:
        (tmp_path / "transforms_train.json").write_text(text)
    with pytest.raises(UserError, match=f"transforms_train.json.*{message}"):
        RadianceField.check_data(RadianceField.Params(scene=tmp_path))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:60]), "cannot be read"),
        (lambda path: Image.new("RGB", (9, 8)).save(path), "differs in size"),
    ],
)
def test_a_bad_picture_is_named(scene, damage, message):
    damage(scene / "train/r_2.png")
    with pytest.raises(UserError, match=f"r_2.png.*{message}"):
        read_views(scene, "train")


def test_no_procedural_validation_view_is_a_training_view(views):
    cameras = procedural_views("train", downscale=48).poses[:, :3, 3]
    assert torch.cdist(views.poses[:, :3, 3], cameras).min() > 0.1
