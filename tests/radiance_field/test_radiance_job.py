"""The radiance field, trained by the launcher."""

import json

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from launcher import load_job

pytestmark = pytest.mark.slow

SMALL = [
    *("params.downscale=4", "params.resolutions=[8,24]", "params.steps_per_ray=32", "params.occupancy_resolution=16"),
    *("params.points_per_step=8192", "params.refresh_every_steps=8"),
    *("train.steps=100", "checkpoint.every_steps=45", "validation.every_steps=50", "log.every_steps=10"),
]


def checkpoint(run, step):
    return torch.load(run / f"checkpoints/step-{step:09d}.pt", weights_only=True)


@pytest.mark.long
def test_it_learns_and_resumes_exactly(cli, tmp_path):
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    cli("submit", "radiance_field/demo", *SMALL, "--local", "--procs", 3, "--run-dir", whole)
    lines = [json.loads(line) for line in (whole / "metrics.jsonl").read_text().splitlines()]
    first, last = lines[0], lines[-1]
    assert last["val/unseen/psnr"] > 18  # At this small size; the demo itself passes 30.
    assert last["lr/grid"] > last["lr/mlp"]
    assert EventAccumulator(str(whole / "tensorboard")).Reload().Tags()["images"] == ["val/unseen/views"]

    # As the occupancy grid empties, the controller spends the same number of points on more rays.
    assert load_job(whole).occupancy.occupied.float().mean() < 0.5
    assert last["dynamic_batch/points"] > first["dynamic_batch/points"]
    assert last["speed/points_per_second"] * last["speed/step_seconds"] == pytest.approx(8192, rel=0.1)
    assert last["speed/rays_per_second"] > 0

    cli("resume", whole, "--from-step", 45, "--run-dir", resumed)
    torch.testing.assert_close(checkpoint(resumed, 100)["model"], checkpoint(whole, 100)["model"], rtol=0, atol=0)
    assert json.loads((resumed / "results.json").read_text()) == json.loads((whole / "results.json").read_text())
