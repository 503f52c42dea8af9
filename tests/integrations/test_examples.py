"""The examples with a Session or a callback, below real supervisors, daemons and launchers."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import launcher
from tests.contract.commands import curves, exported, results
from tests.integrations.conftest import has_been_signalled
from tests.support.runs import attempts, processes_of, wait_for_state
from tests.support.scripts import ending, log_of, start_run
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]


def assert_same_bits(run, reference):
    torch.testing.assert_close(exported(run), exported(reference), rtol=0, atol=0)
    assert curves(run) == curves(reference)


@pytest.mark.slurm
@pytest.mark.parametrize(
    "command",
    [
        "session_loop.py",
        pytest.param("lightning_trainer.py", marks=pytest.mark.long),
        pytest.param("hugging_face_trainer.py --output-dir {run}/trainer", marks=pytest.mark.long),
    ],
    ids=["session", "lightning", "transformers"],
)
def test_an_example_is_preempted_on_two_nodes_loses_a_rank_and_completes(cluster, run, cli, tmp_path, pauses, command):
    def is_live():
        assert launcher.status(run)["state"] in ("pending", "running"), log_of(run)
        return True

    shutil.copy(EXAMPLES / command.split()[0], tmp_path)
    words = [*command.split(), "--epochs", "3"]
    flags = ("--nodes", 2, "--partition", "grace", "--run-dir", run, "checkpoint.every_steps=40")
    cli("run", *flags, "--", sys.executable, *words)
    pauses.arrival(20, is_live)
    cluster.preempt()
    wait_until(lambda: has_been_signalled(run), "SLURM's signal")
    pauses.release(20)
    victim = pauses.arrival(45, is_live)
    wait_until((run / "checkpoints" / "step-000000040.pt").exists, "the checkpoint")
    os.kill(victim, signal.SIGKILL)
    status = wait_for_state(run, "completed")
    starts, _, reasons = zip(*attempts(run), strict=True)
    assert reasons == ("preempted", "killed", "completed") and starts[:2] == (0, 20)
    assert starts[2] == 44 if command == "session_loop.py" else starts[2] >= 40  # a Session's survivor saves
    assert pauses.updates(0) == [*range(1, 46), *range(starts[2] + 1, 49)]
    assert (status["step"], status["total_steps"]) == (48, 48) and status["goodput"] > 0
    assert any("loss" in name for name in status["metrics"]) and not processes_of(run)
    if command == "session_loop.py":
        plain = {name: value for name, value in os.environ.items() if name != "PAUSES"}
        plain["LAUNCHER_RUN"] = str(tmp_path / "undisturbed")
        subprocess.run(
            [*TORCHRUN, "--standalone", "--local-addr=127.0.0.1", *words], env=plain, cwd=tmp_path, check=True
        )
        assert attempts(tmp_path / "undisturbed") == [(0, 48, "completed")]
        assert_same_bits(run, tmp_path / "undisturbed")


def test_below_torchrun_a_stop_is_a_stop_whatever_torchrun_makes_of_it(run, tmp_path, pauses):
    script = shutil.copy(EXAMPLES / "session_loop.py", tmp_path)
    command = start_run(run, "--procs", 2, "--per-node", "--", *TORCHRUN, "--master-port={master_port}", script)
    pauses.arrival(20, lambda: command.poll() is None)
    command.send_signal(signal.SIGTERM)
    wait_until(lambda: has_been_signalled(run), "the keeper to pass it on")
    pauses.release(20)
    code, output = ending(command)
    assert (code, attempts(run), launcher.status(run)["step"]) == (75, [(0, 20, "signal")], 20), output


EVALUATES = """
import pathlib, sys, time, launcher

counts = {"steps": 0}
session = launcher.Session(counts=counts)
for step in session.steps(3):
    counts["steps"] += 1
if not (mark := pathlib.Path("evaluating")).exists():
    mark.touch()
    time.sleep(600)
session.log(counted=counts["steps"])
"""


def test_a_script_that_is_stopped_after_its_loop_comes_back_for_the_rest(run, tmp_path, cli):
    (tmp_path / "train.py").write_text(EVALUATES)
    command = start_run(run, "--", sys.executable, "train.py")
    wait_until((tmp_path / "evaluating").exists, "the evaluation")
    command.send_signal(signal.SIGTERM)
    assert ending(command)[0] == 75
    cli("resume", run)
    assert attempts(run) == [(0, 3, "signal"), (3, 3, "completed")] and results(run) == {"counted": 3}


RAISES = """
import torch, torch.distributed as dist, launcher

session = launcher.Session()
dist.init_process_group("gloo")
for step in session.steps(100):
    dist.all_reduce(torch.ones(1))
    if step == 50 and dist.get_rank() == 1:
        raise launcher.UserError("Sample 7 is empty.")
"""


def test_the_rank_that_raises_is_named_with_its_step(run, tmp_path):
    """Rank 0 serves the store here, first for the Session and then for the process group too."""
    (tmp_path / "train.py").write_text(RAISES)
    code, output = ending(start_run(run, "--procs", 2, "--", sys.executable, "train.py"))
    [only] = launcher.status(run)["attempts"]
    assert (code, only["reason"]) == (1, "error"), output
    assert [only["failure"][key] for key in ("message", "rank", "step")] == ["Sample 7 is empty.", 1, 50]
