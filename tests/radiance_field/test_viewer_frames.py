"""The viewer without its page, which tests/browser drives."""

import shutil

import numpy as np
import pytest
import torch

import launcher
from jobs.radiance_field import RadianceField
from jobs.radiance_field.cli import ssh_line
from jobs.radiance_field.viewer import frames
from jobs.radiance_field.viewer.following import Follower
from jobs.radiance_field.viewer.frames import Camera, Frame, Shot
from tests.support.extras import Line
from tests.support.results import finished
from tests.support.runs import make_run
from tests.support.training import train

SMALL = {"resolutions": [4], "steps_per_ray": 64, "occupancy_resolution": 4, "downscale": 24}
ABOVE = ((1.0, 0.0, 0.0, 0.0), (0.0, 1.0, 0.0, 0.0), (0.0, 0.0, 1.0, 4.0))


class Slab(torch.nn.Module):
    """Red, with its top at the origin, and only where x and y are positive."""

    def forward(self, position, direction):
        inside = (position[:, 2] < 0.5) & (position[:, :2] > 0.5).all(1)
        return 1e4 * inside, torch.tensor([1.0, 0.0, 0.0]).expand_as(position)


def slab(step):
    job = RadianceField(RadianceField.Params(resolutions=(1,), steps_per_ray=64, occupancy_resolution=1))
    job.field, job.progress = Slab(), job.progress._replace(step=step)
    return job


def until_idle(stream):
    return [each for each in iter(stream.__next__, False) if isinstance(each, Frame)]


def test_a_picture_is_coarse_while_the_camera_moves_and_sharp_at_rest(monkeypatch):
    monkeypatch.setattr(frames, "COARSE_SECONDS", 0)
    monkeypatch.setattr(frames, "REST_SECONDS", float("inf"))
    camera = Camera(slab(1), Shot(ABOVE, 0.5, 1.5, 100, shows_depth=False))
    stream = camera.frames()
    assert [(each.pixels.shape, each.is_sharp) for each in until_idle(stream)] == [((24, 36, 3), False)]

    monkeypatch.setattr(frames, "REST_SECONDS", 0)
    *_, sharp = until_idle(stream)
    assert sharp.is_sharp and sharp.pixels.shape == (100, 150, 3) and not until_idle(stream)
    assert (sharp.pixels[:48, 77:] == [255, 0, 0]).all() and (sharp.pixels[52:] == 255).all()
    np.testing.assert_allclose(sharp.depth[:48, 77:], 4, atol=0.06)

    camera.job = slab(2)
    assert [(each.step, each.is_sharp) for each in until_idle(stream)] == [(2, True)]
    camera.shot = camera.shot._replace(shows_depth=True)
    first, *_ = until_idle(stream)
    assert not first.is_sharp and first.pixels[:10, 20:].min() > 0 == first.pixels[14:].max()


def test_it_follows_the_checkpoints_and_writes_nothing(run):
    settings = {"params": SMALL, "train": {"steps": 2, "batch_size": 1}, "checkpoint.every_steps": 1}
    launcher.Trainer(make_run(run, settings, "radiance_field/demo"))()
    last = shutil.move(run / "checkpoints/step-000000002.pt", run / "aside")
    follower = Follower(str(run), "cpu")
    first = follower.job
    follower.look()
    assert follower.job is first and first.progress.step == 1
    shutil.move(last, run / "checkpoints/step-000000002.pt")
    files = {path: path.stat().st_mtime_ns for path in run.rglob("*")}
    follower.look()
    assert follower.job.progress.step == 2 and files == {path: path.stat().st_mtime_ns for path in run.rglob("*")}
    for step, left in ((2, 1), (1, None)):
        (run / f"checkpoints/step-{step:09}.pt").unlink()
        follower.look()
        assert (follower.job and follower.job.progress.step) == left


def test_other_runs_are_refused(tmp_path):
    command = finished(tmp_path / "command", [], command={"words": ["true"], "folder": "/"}).path
    other, empty = train(tmp_path / "line", Line), make_run(tmp_path / "empty")
    for run, device, message in [
        (command, "cpu", "run of a command"),
        (other, "cpu", "trains a Line"),
        (empty, "cpu", "no checkpoint"),
        (other, "gpu", "--device gpu"),
    ]:
        with pytest.raises(launcher.UserError, match=message):
            Follower(str(run), device)


def test_the_ssh_line_jumps_through_the_login_node_from_inside_a_job(monkeypatch):
    monkeypatch.setenv("LOGNAME", "ada")
    monkeypatch.setattr("socket.gethostname", lambda: "n7")
    assert ssh_line(8081) == "ssh -N -L 8081:127.0.0.1:8081 ada@n7"
    monkeypatch.setenv("SLURM_SUBMIT_HOST", "login")
    assert ssh_line(8081) == "ssh -N -J ada@login -L 8081:127.0.0.1:8081 ada@n7"
