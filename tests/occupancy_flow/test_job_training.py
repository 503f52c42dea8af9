"""The shipped configs, trained."""

import json
import math

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from jobs.occupancy_flow import OccupancyFlow
from jobs.occupancy_flow.metrics import METRICS
from launcher import load_job
from launcher.config.files import load_config
from tests.occupancy_flow.test_job import backward, evaluate

pytestmark = pytest.mark.slow

SHORT = [
    "params.simulated.train=8",
    "params.simulated.val=7",
    "train.batch_size=2",
    "train.steps=4",
    "validation.batch_size=2",
]
RANDOM = ["params.model.dropout=0.1", "params.model.drop_path=0.1"]
RANDOM += ["params.augment.flip=0.5", "params.augment.other_start=0.5", "params.augment.turn_degrees=20"]
GPU = pytest.mark.gpu


def results(run):
    return json.loads((run / "results.json").read_text())


def assert_all_metrics(run):
    for name in METRICS:
        assert math.isfinite(results(run)[f"val/scenes/{name}"])
        assert math.isfinite(results(run)[f"val/scenes/baseline/{name}"])
        assert math.isfinite(results(run)[f"val/scenes/constant_velocity/{name}"])
    assert 0 < results(run)["val/scenes/vehicles_observed_auc_waypoint_8"] < 1


@pytest.mark.parametrize(
    "resources",
    [
        ["--procs", 2],
        pytest.param(["train.deterministic=true", "train.precision=bf16", "--gpus", 1], marks=[GPU, pytest.mark.long]),
    ],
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
@pytest.mark.real_gpu("Triton, and the speed for a full model in half precision")
@pytest.mark.parametrize("config", ["occupancy_flow/strajnet", "occupancy_flow/rollout"])
@pytest.mark.parametrize(
    "settings", [["train.precision=fp16"], ["train.precision=bf16", "train.compile=true"]], ids=str
)
def test_the_full_model_trains_on_a_gpu(cli, tmp_path, config, settings):
    cli("submit", config, *SHORT, *settings, "--local", "--gpus", 1, "--run-dir", tmp_path / "run")
    assert_all_metrics(tmp_path / "run")


@pytest.mark.parametrize(("name", "parameters"), [("strajnet", 13_294_684), ("rollout", 1_522_260)])
def test_the_full_model_takes_a_step_and_validates_on_a_real_record(real_record, name, parameters):
    params = load_config(f"occupancy_flow/{name}").values.get("params", {})
    job = OccupancyFlow(OccupancyFlow.Params.model_validate(params | {"train": real_record, "val": real_record}))
    gradients = backward(job, job.collate([job.train_data()[0]])).values()
    assert sum(gradient.isfinite().sum() for gradient in gradients) == parameters
    result = evaluate(job, [job.collate([job.val_data()["scenes"][0]])])
    assert all(math.isfinite(result[metric]) for metric in METRICS)
    # What Waymo's own code gives for copying the present in this scene.
    assert result["baseline"]["vehicles_observed_auc"] == pytest.approx(0.3299, abs=1e-4)
