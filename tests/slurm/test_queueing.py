"""What a run asks SLURM for, and what it keeps from one allocation to the next."""

import json
import os
import sys
import tempfile

import pytest
import torch

import launcher
from tests.support.runs import attempts, last_checkpoint, wait_for_state
from tests.support.scripts import PUPPET, log_of, reasons, starts, submit_puppet, write_files
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slurm

JOB = """
import json, os, torch, launcher
from tests.support.toy import reach

class Line(launcher.Job):
    def __init__(self, params):
        super().__init__(params)
        self.layer = torch.nn.Linear(1, 1)

    def train_data(self):
        return torch.arange(50.0).view(-1, 1) / 50

    def forward(self, batch):
        return launcher.Output(losses={"fit": (self.layer(batch) - batch.sin()).square().mean()})

class Pause(launcher.Callback):
    def on_step_end(self, *arguments):
        from torch._dynamo.utils import counters
        print("compiler", json.dumps(counters["inductor"]))
        reach("step")
"""
SETTINGS = {"job": "line.py:Line", "callbacks": [{"name": "line.py:Pause"}], "train": {"batch_size": 7, "steps": 9}}
SETTINGS |= {"optimizers": {"default": {"name": "sgd", "lr": 0.3}}}


def occupy(cluster, *options):
    return cluster("sbatch", "--parsable", "--exclusive", "--output=/dev/null", *options, "--wrap=sleep 600")


def sizes(run):
    return [attempt["ranks"] for attempt in launcher.status(run)["attempts"]]


@pytest.mark.newer_slurm
def test_a_range_of_nodes_and_a_minimum_time_are_asked_for_anew_at_each_requeue(cluster, run, orders):
    """Backfill starts it on two nodes for five minutes, ahead of a job that waits for all three."""
    others = [occupy(cluster, "--nodelist=n3", "--time=20")]
    wait_until(lambda: cluster.job(others[0], "JobState") == "RUNNING", "n3 to be taken")
    others.append(occupy(cluster, "--nodes=3", "--time=5"))
    orders.give("step-5", "await_signal")
    job = submit_puppet(run, "slurm.min_time=8m", "slurm.sbatch.nice=100", nodes="1-3", time="1h")
    orders.arrival("step-5")
    assert "00:08:00" <= cluster.job(job, "TimeLimit") <= "00:20:00"
    assert "--signal=USR2@120\n" in (run / "slurm" / f"{job}_submission.sh").read_text()
    cluster("scancel", *others)
    cluster("scontrol", "requeuehold", job)
    wait_until(lambda: cluster.job(job, "TimeLimit") == "01:00:00", "the whole time to be asked for")
    cluster("scontrol", "release", job)
    wait_for_state(run, "completed")
    assert (attempts(run), sizes(run)) == ([(0, 6, "requeued"), (6, 12, "completed")], [2, 3])


@pytest.mark.newer_slurm
def test_a_command_is_told_the_size_that_it_got(cluster, run, orders, cli):
    orders.give("step-5", "await_signal")
    report = f"echo {{nodes}} {{ranks}} $WORLD_SIZE $TORCHINDUCTOR_CACHE_DIR; exec {sys.executable} {PUPPET}"
    done = cli(
        "run",
        "--run-dir",
        run,
        "--nodes",
        "1-3",
        "--gpus",
        2,
        "slurm.gpu_request=gpus-per-task",
        "--",
        "sh",
        "-c",
        report,
    )
    assert "2 to 6: 1 to 3 nodes x 2 GPUs" in done.stdout and "must split its global batch" in done.stderr
    orders.arrival("step-5")
    cluster("scontrol", "update", "NodeName=n1", "State=DRAIN", "Reason=test")
    (run / ".launcher/.compile-cache").mkdir()
    cluster("scancel", "--signal=USR2", job := launcher.status(run)["job_id"])
    wait_for_state(run, "completed")
    assert (starts(run), sizes(run)) == ([0, 6], [6, 4])
    first, second = (line.split() for line in log_of(run).splitlines() if ".compile-cache" in line)
    assert (first[:3], second[:3]) == (["3", "6", "6"], ["2", "4", "4"])
    assert first[3] == second[3] and first[3] in log_of(run, 1) and first[3] not in log_of(run, 2)
    wait_until(lambda: cluster.job(job, "JobState") == "COMPLETED", "the job to end")
    assert not (run / ".launcher/.compile-cache").exists()


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("run", "/mine", "/mine"),
        ("run", f"{tempfile.gettempdir()}/torchinductor_ada", "/run/.launcher/.compile-cache/node-0-"),
        ("a run", None, "unset"),
    ],
)
def test_the_compile_cache_yields_to_the_users_own(cluster, tmp_path, cli, name, value, expected):
    variables = {key: text for key, text in (os.environ | {"TORCHINDUCTOR_CACHE_DIR": value}).items() if text}
    cli("run", "--run-dir", name, "--", "sh", "-c", "echo ${TORCHINDUCTOR_CACHE_DIR-unset}", env=variables)
    wait_for_state(tmp_path / name, "completed")
    assert expected in log_of(tmp_path / name)


def requeue_once_without(cluster, node, run, orders, *overrides, **flags):
    write_files(run.parent, {"line.py": JOB, "line.yaml": json.dumps(SETTINGS)})
    orders.give("step", "await_signal")
    launcher.submit(run.parent / "line.yaml", overrides, run_dir=run, **flags)
    orders.arrival("step")
    cluster("scontrol", "update", f"NodeName={node}", "State=DRAIN", "Reason=test")
    cluster("scancel", "--signal=USR2", launcher.status(run)["job_id"])
    wait_for_state(run, "completed")
    assert reasons(run) == ["time_limit", "completed"]


@pytest.mark.long
def test_a_job_trains_on_the_same_batches_whatever_size_it_gets(cluster, run, orders, tmp_path):
    requeue_once_without(cluster, "n2", run, orders, nodes="1-3")
    assert sizes(run) == [3, 2]
    alone = launcher.submit(tmp_path / "line.yaml", local=True, run_dir=tmp_path / "alone")
    torch.testing.assert_close(last_checkpoint(run)["model"], last_checkpoint(alone)["model"])


@pytest.mark.long
def test_a_job_compiles_once_though_it_comes_back_to_an_empty_tmp(cluster, run, orders, tmp_path):
    empty_tmp = f"slurm.setup=['export TMPDIR=$(mktemp -d -p {tmp_path})']"
    requeue_once_without(cluster, "n1", run, orders, "train.compile=true", empty_tmp, nodes=1)
    first, *_, last = (json.loads(line[9:]) for line in log_of(run).splitlines() if line.startswith("compiler "))
    assert first["fxgraph_cache_miss"] and last["fxgraph_cache_hit"] and not last.get("fxgraph_cache_miss")
