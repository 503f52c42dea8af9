"""The shipped configs, trained by the launcher."""

import json
import math

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from jobs.occupancy_flow.metrics import METRICS
from launcher import load_job

pytestmark = pytest.mark.slow

SHORT = [
    "params.simulated.train=8",
    "params.simulated.val=7",
    "train.batch_size=3",
    "train.steps=4",
    "validation.batch_size=2",
]
RANDOM = ["params.model.dropout=0.1", "params.model.drop_path=0.1"]
GPU = pytest.mark.gpu


def results(run):
    return json.loads((run / "results.json").read_text())


def assert_all_metrics(run):
    for name in METRICS:
        assert math.isfinite(results(run)[f"val/scenes/{name}"])
        assert math.isfinite(results(run)[f"val/scenes/baseline/{name}"])


@pytest.mark.parametrize(
    "resources",
    [["--procs", 3], pytest.param(["train.deterministic=true", "train.precision=bf16", "--gpus", 1], marks=GPU)],
    ids=["cpu", "cuda"],
)
def test_the_demo_reports_previews_and_resumes_exactly(cli, tmp_path, resources):
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    cli("submit", *SHORT, *RANDOM, "checkpoint.every_steps=3", *resources, "--local", "--run-dir", whole)
    assert_all_metrics(whole)
    assert len(EventAccumulator(str(whole / "tensorboard")).Reload().Tags()["images"]) == 2
    cli("resume", whole, "--from-step", 3, "--run-dir", resumed)
    torch.testing.assert_close(load_job(resumed).state_dict(), load_job(whole).state_dict(), rtol=0, atol=0)
    assert results(resumed) == results(whole)


@GPU
@pytest.mark.parametrize(
    "settings", [["train.precision=fp16"], ["train.precision=bf16", "train.compile=true"]], ids=str
)
def test_the_full_model_trains_on_a_gpu(cli, tmp_path, settings):
    cli("submit", "occupancy_flow/strajnet", *SHORT, *settings, "--local", "--gpus", 1, "--run-dir", tmp_path / "run")
    assert_all_metrics(tmp_path / "run")


def test_the_full_model_trains_validates_and_saves_on_a_real_record(cli, tmp_path, real_record):
    data = [f"params.train={real_record}", f"params.val={real_record}"]
    short = ["train.batch_size=1", "train.steps=1", "train.workers=0"]
    cli("submit", "occupancy_flow/strajnet", *data, *short, "--local", "--procs", 1, "--run-dir", tmp_path / "run")
    assert_all_metrics(tmp_path / "run")
    # What Waymo's own code gives for copying the present in this scene.
    assert results(tmp_path / "run")["val/scenes/baseline/vehicles_observed_auc"] == pytest.approx(0.3299, abs=1e-4)
    assert sum(parameter.numel() for parameter in load_job(tmp_path / "run").parameters()) == 13_294_684
