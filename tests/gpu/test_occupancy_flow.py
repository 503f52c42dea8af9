"""The occupancy demo on a real Waymo scene, submitted as a user would."""

import json
import math

import pytest
import torch

import launcher
from jobs.occupancy_flow.metrics import METRICS
from tests.occupancy_flow.conftest import real_record, womd  # noqa: F401
from tests.support.runs import attempts, wait_for_state
from tests.support.scripts import log_of
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.gpu, pytest.mark.slow, pytest.mark.long]


@pytest.fixture
def demo(real_record, run, tmp_path):  # noqa: F811
    """The words of a submit. The one scene stands in its file twice, so that each of two ranks has one."""
    (scenes := tmp_path / "scenes.tfrecord").write_bytes(2 * real_record.read_bytes())
    settings = [f"params.train={scenes}", f"params.val={scenes}", "train.batch_size=2", "train.steps=24"]
    return ["occupancy_flow/demo", *settings, "train.deterministic=true", "log.every_steps=1"]


def assert_trained_and_validated(run):
    assert launcher.status(run)["state"] == "completed" and "device cuda:0" in log_of(run)
    results = json.loads((run / "results.json").read_text())
    assert all(math.isfinite(results[f"val/scenes/{name}"]) for name in METRICS)
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    losses = [line["train/loss"] for line in lines if "train/loss" in line]
    assert len(losses) == 24 and losses[-1] < losses[0]


def test_on_one_gpu(cli, demo, run):
    cli("submit", *demo, "--local", "--gpus", 1, "--run-dir", run)
    assert_trained_and_validated(run)


@pytest.mark.slurm
def test_on_two_nodes_through_a_preemption(cli, demo, run, cluster, standin):
    """The test cluster's GPUs are no devices, so it takes the stand-in."""
    cli("submit", *demo, "train.device=cuda", "--nodes", 2, "--gpus", 1, "--run-dir", run)
    wait_until(lambda: launcher.status(run)["step"], "a step")
    cluster.preempt()
    wait_for_state(run, "completed")
    (_, stop, reason), second = attempts(run)
    assert reason == "preempted" and second == (stop, 24, "completed")
    assert_trained_and_validated(run)
    cli("submit", *demo, "--local", "--gpus", 2, "--run-dir", straight := run.with_name("straight"))
    torch.testing.assert_close(*(launcher.load_job(each).state_dict() for each in (run, straight)), rtol=0, atol=0)
