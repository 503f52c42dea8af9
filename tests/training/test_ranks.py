"""What must not depend on the number of ranks, and what must."""

import json
import subprocess
import sys

import pytest
import torch

import launcher
from launcher.runs.directory import Run
from launcher.runs.history import read_history
from tests.support.runs import (
    EXTRAS,
    LINE,
    TOY,
    assert_same_bits,
    attempts,
    last_checkpoint,
    make_run,
    metrics,
    train_here,
    train_with_stops,
)

pytestmark = pytest.mark.slow

STOP_AT_5 = [{"name": f"{EXTRAS}:StopAt", "steps": [5]}]


def test_four_ranks_validate_each_sample_once_and_draw_their_own_masks(tmp_path):
    settings = {"job": f"{EXTRAS}:Census", "train.steps": 3, "validation.batch_size": 2}
    run = launcher.submit(LINE, settings, local=True, procs=4, run_dir=tmp_path / "four")
    results = json.loads((run / "results.json").read_text())
    assert results == pytest.approx(
        json.loads((train_here(tmp_path / "one", settings, LINE) / "results.json").read_text())
    )
    for name, size, total, largest in (("many", 11, 55, 10), ("few", 2, 8, 5)):
        found = [results[f"val/{name}/{key}"] for key in ("count/all", "count/distinct", "total", "largest", "sample")]
        assert found == pytest.approx([size, size, total, largest, total / size])
    draws = [
        line.split("|")
        for log in (run / "logs").iterdir()
        for line in log.read_text().splitlines()
        if line.startswith("draw|")
    ]
    assert len({mask for _, _, mask, _ in draws}) == len(draws) == 12
    assert sorted(json.loads(sample)[0] for *_, sample in draws) == list(range(12))


def test_other_hardware_keeps_the_batch_the_order_and_the_schedule(tmp_path, run):
    """Thirteen samples over three ranks, then two: the shares are uneven, and must be weighted."""
    settings = {"params.noisy": False, "train.micro_batch_size": 4}
    launcher.submit(TOY, {**settings, "callbacks": STOP_AT_5}, local=True, procs=3, run_dir=run)
    launcher.resume(run, procs=2)
    assert [(each["ranks"], each["end_step"]) for each in launcher.status(run)["attempts"]] == [(3, 5), (2, 12)]
    reference = train_here(tmp_path / "one", {**settings, "callbacks": []})
    torch.testing.assert_close(last_checkpoint(run)["model"], last_checkpoint(reference)["model"], rtol=0, atol=1e-5)
    for key in ("train/index", "train/loss", "lr/body", "lr/head"):
        assert [line[key] for line in metrics(run)] == pytest.approx(
            [line[key] for line in metrics(reference)], rel=1e-4
        )


def test_ranks_agree_on_the_dynamic_batch(tmp_path, run):
    launcher.submit(LINE, {"job": f"{EXTRAS}:Rays"}, local=True, procs=2, run_dir=run)
    reference = train_with_stops(tmp_path / "one", [], {"job": f"{EXTRAS}:Rays"}, LINE)
    assert [line["dynamic_batch/points"] for line in metrics(run)] == [
        line["dynamic_batch/points"] for line in metrics(reference)
    ]
    torch.testing.assert_close(last_checkpoint(run)["model"], last_checkpoint(reference)["model"])


@pytest.mark.long
def test_unused_parameters_are_named_and_then_allowed(tmp_path, run, caplog):
    settings = {"job": f"{EXTRAS}:Branches", "optimizers.default.name": "adamw", "callbacks": STOP_AT_5}
    with pytest.raises(RuntimeError, match="has failed"):
        launcher.submit(LINE, settings, local=True, procs=2, run_dir=run)
    [attempt] = launcher.status(run)["attempts"]
    assert "did not depend on odd in this step" in attempt["failure"]["message"] and attempt["end_step"] == 0
    launcher.resume(run, {"train.unused_parameters": True})
    launcher.resume(run)
    reference = train_here(tmp_path / "one", {**settings, "callbacks": []}, LINE)
    torch.testing.assert_close(last_checkpoint(run)["model"], last_checkpoint(reference)["model"])
    assert "train.unused_parameters=true" in caplog.text


@pytest.mark.long
def test_worker_under_torchrun(run, undisturbed, cli):
    assert cli("create", TOY, "--run-dir", run).stdout == f"{run}\n"
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    subprocess.run([*torchrun, "-m", "launcher", "worker", run], check=True)
    history = read_history(Run(run))
    assert history.attempts[0].start_time < history.submissions[0].time  # the imports count as start-up
    assert attempts(run) == [(0, 12, "completed")]
    assert_same_bits(run, undisturbed(2))


def test_the_pickled_trainer_imports_no_torch(run, real_python):
    import pickle

    code = "import pickle, sys; pickle.load(sys.stdin.buffer); sys.exit('torch' in sys.modules)"
    assert (
        subprocess.run([sys.executable, "-c", code], input=pickle.dumps(launcher.Trainer(make_run(run)))).returncode
        == 0
    )


def test_accumulation_syncs_once_a_step(tmp_path):
    (tmp_path / "counting.py").write_text(
        "from torch.nn.parallel import DistributedDataParallel as Ddp\n"
        "from tests.support.extras import Line\n"
        "forward = Ddp.forward\n"
        "Ddp.forward = lambda self, work: (print('sync', self.require_backward_grad_sync), forward(self, work))[1]\n"
    )
    settings = {"job": f"{tmp_path}/counting.py:Line", "train": {"batch_size": 5, "micro_batch_size": 1, "steps": 2}}
    run = launcher.submit(LINE, settings, local=True, procs=2, run_dir=tmp_path / "run")
    syncs = [
        [line[5:] for line in (run / "logs" / f"rank-{rank}.log").read_text().splitlines() if line.startswith("sync ")]
        for rank in (0, 1)
    ]
    rehearsal = ["True"]
    assert syncs == [rehearsal + ["False", "False", "True"] * 2, rehearsal + ["False", "True"] * 2]
