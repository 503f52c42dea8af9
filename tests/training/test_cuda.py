"""`make test-gpu`: the trainer on real GPUs."""

import json

import pytest
import torch

import launcher
from tests.support.runs import EXTRAS, LINE, TOY, assert_same_bits, attempts, last_checkpoint, metrics, train_here

pytestmark = pytest.mark.gpu


def stops(*steps):
    return [{"name": f"{EXTRAS}:StopAt", "steps": list(steps)}]


def on_gpus(run, settings, config=TOY, gpus=None):
    return launcher.submit(config, settings, local=True, gpus=gpus or min(3, torch.cuda.device_count()), run_dir=run)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_nccl_starts_and_each_precision_resumes_exactly(tmp_path, precision):
    settings = {"train.precision": precision, "train.deterministic": True, "train.workers": 2}
    run = on_gpus(tmp_path / "stopped", {**settings, "callbacks": stops(5)})
    launcher.resume(run)
    assert [reason for *_, reason in attempts(run)] == ["signal", "completed"]
    assert "device cuda:0" in (run / "logs" / "rank-0.log").read_text()
    assert_same_bits(run, on_gpus(tmp_path / "straight", {**settings, "callbacks": stops()}))


def test_validation_on_gpus_equals_that_on_the_cpu(tmp_path):
    settings = {"job": f"{EXTRAS}:Census"}
    runs = (
        on_gpus(tmp_path / "gpu", settings, LINE),
        train_here(tmp_path / "cpu", {**settings, "train.device": "cpu"}, LINE),
    )
    on_gpu, on_cpu = (json.loads((run / "results.json").read_text()) for run in runs)
    assert on_gpu == pytest.approx(on_cpu, rel=1e-5)


def test_an_ordinary_step_never_makes_the_host_wait(run):
    settings = {"callbacks": [{"name": f"{EXTRAS}:ForbidSyncs", "first": 3, "last": 6}], "log.every_steps": 100}
    settings |= {"optimizers.default.name": "adamw", "validation.every_steps": 100, "train.clip_grad_norm": 1}
    assert attempts(on_gpus(run, {**settings, "train.workers": 1}, LINE)) == [(0, 8, "completed")]


def test_a_step_that_is_not_finite_is_skipped_on_the_device(run, orders):
    orders.give("step-1", "nan")
    settings = {"optimizers.head": {"name": "adamw", "lr": 0.01}, "checkpoint": {"every_steps": 1, "keep": 20}}
    (config := run.with_name("adamw.yaml")).write_text(
        json.dumps(
            {
                "job": f"{TOY.with_suffix('.py')}:Toy",
                "train": {"batch_size": 12, "steps": 4},
                "optimizers": {"body": {}},
            }
        )
    )
    on_gpus(run, settings, config)
    before, after = (
        torch.load(run / "checkpoints" / f"step-{step:09}.pt", weights_only=True)["model"] for step in (1, 2)
    )
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert sum(line.get("train/skipped_steps", 0) for line in metrics(run)) == 1
    assert all(value.isfinite().all() for value in last_checkpoint(run)["model"].values())


def test_a_gpu_run_goes_on_on_the_cpu(run):
    on_gpus(run, {"callbacks": stops(5)}, gpus=1)
    launcher.resume(run, procs=1)
    assert attempts(run)[-1][1:] == (12, "completed")
