"""`launcher run` on real daemons."""

import json
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch

import launcher
from launcher.runs.directory import Run
from tests.support.runs import processes_of, wait_for_state
from tests.support.scripts import PUPPET, log_of, reasons, starts, write_files
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slurm

EXAMPLES = Path(__file__).parents[2] / "examples"

TORCHRUN = "torchrun --nnodes {nodes} --nproc-per-node {ranks_per_node} --node-rank {node_rank} "
TORCHRUN += "--master-addr {master_addr} --master-port {master_port}"
ACCELERATE = "accelerate launch --multi_gpu --num_machines {nodes} --num_processes {ranks} --machine_rank {node_rank} "
ACCELERATE += "--main_process_ip {master_addr} --main_process_port {master_port}"

# Has an example's rank 0 wait when it prints certain steps, so that the test can step in there without changing it.
PAUSES = """
import builtins, os, pathlib, signal, time

def pausing_print(*values, plain=print, **options):
    plain(*values, **options)
    mark = pathlib.Path(os.environ.get("LAUNCHER_RUN", "/nonexistent"), str(values[:1])[2:9])
    if mark.name in ("step 30", "step 60") and os.environ.get("RANK", "0") == "0" and not mark.exists():
        handler, received = signal.getsignal(signal.SIGTERM), []
        signal.signal(signal.SIGTERM, lambda *args: received.append(handler(*args)))
        mark.write_text(str(os.getpid()))
        while not received:
            time.sleep(0.02)

builtins.print = pausing_print
"""


@pytest.mark.parametrize(
    ("flags", "command"),
    [
        ("--nodes 1", "python plain.py"),
        pytest.param("--nodes 2", "python ddp.py", marks=[pytest.mark.newer_slurm, pytest.mark.long]),
        pytest.param("--nodes 2 --per-node", f"{TORCHRUN} ddp.py", marks=pytest.mark.long),
        pytest.param("--nodes 2 --per-node", f"{ACCELERATE} accelerated.py", marks=pytest.mark.long),
    ],
    ids=["plain", "ddp", "torchrun", "accelerate"],
)
def test_an_example_is_preempted_loses_a_rank_and_completes(cluster, run, cli, tmp_path, monkeypatch, flags, command):
    script = shutil.copy(EXAMPLES / command.split()[-1], tmp_path)
    write_files(tmp_path, {".pauses/sitecustomize.py": PAUSES})
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}/.pauses:{os.environ['PYTHONPATH']}")
    cli("run", *flags.split(), "--run-dir", run, "--", *command.split(), "--out", "out")
    Path(script).write_text("raise SystemExit('edited after submission')")

    def rank_paused_at(step):
        assert launcher.status(run)["state"] in ("pending", "running"), log_of(run)
        return (mark := run / f"step {step}").exists() and mark.read_text()

    wait_until(lambda: rank_paused_at(30), "step 30", pause=0.5)
    cluster.preempt()
    os.kill(int(wait_until(lambda: rank_paused_at(60), "step 60", pause=0.5)), signal.SIGKILL)
    _, lost, _ = wait_for_state(run, "completed")["attempts"]
    assert starts(run) == [0, 30, 50]
    assert reasons(run) == ["preempted", "killed", "completed"]
    assert lost["failure"]["rank"] == 0 and "SIGKILL" in lost["failure"]["message"]
    last = tmp_path / "out" / "last.pt"
    assert (tmp_path / "out" / "step-100").is_dir() or torch.load(last, weights_only=True)["step"] == 100
    assert not processes_of(run)


def test_time_limits_never_use_up_the_budget_of_a_script_that_is_seen_to_resume(
    cluster, run, orders, cli, tmp_path, monkeypatch
):
    """The test cluster signals every process of a job, so the script must outlive USR2 and TERM to get its USR1."""
    monkeypatch.setenv("PUPPET_CHECKPOINT", str(tmp_path / "count"))
    orders.give("step-2", "await_signal", rank=3)
    orders.give("step-5", "await_signal")
    settings = ("--nodes", 2, "--procs", 2, "recovery.max_failures=1", "command.signal=USR1")
    cli("run", *settings, "--run-dir", run, "--", sys.executable, PUPPET, "SIGUSR1")
    orders.arrival("step-2")
    cluster("scancel", "--signal=USR2", launcher.status(run)["job_id"])
    orders.arrival("step-5")
    cluster.preempt()
    wait_for_state(run, "completed")
    assert (starts(run), reasons(run)) == ([0, 3, 6], ["time_limit", "preempted", "completed"])


@pytest.mark.parametrize("settings", [[], pytest.param(["command.checkpoints=out"], marks=pytest.mark.long)])
def test_a_script_that_saves_and_never_loads_is_stopped_with_the_line_that_mends_it(
    cluster, run, cli, tmp_path, settings
):
    script = """
import os, pathlib, signal, sys
if sys.argv[1:]:
    sys.exit(print("resumed from", pathlib.Path(sys.argv[2]).read_text()))
os.makedirs("out", exist_ok=True)
pathlib.Path("out/model.pt").write_text(os.environ["LAUNCHER_ATTEMPT"])
os.system("scancel --signal=USR2 $SLURM_JOB_ID")
signal.pause()
"""
    write_files(tmp_path, {"train.py": script})
    cli("run", *settings, "--run-dir", run, "--", sys.executable, "train.py")
    status = wait_for_state(run, "failed")
    assert reasons(run) == ["time_limit"] * 2 and "not seen to go on from a checkpoint" in status["detail"]
    assert f"launcher resume {run} 'command.checkpoints=" in cli("status", run).stdout
    cli("resume", run, "command.checkpoints=out/*.pt", "--resume-with=--resume {checkpoint}")
    wait_for_state(run, "completed")
    assert log_of(run).endswith("resumed from 2\n")


@pytest.mark.long
def test_a_script_that_starts_over_and_stays_until_slurms_kill_is_not_started_again(cluster, run, cli):
    script = "trap '' TERM; echo starting from step 0; scontrol requeue $SLURM_JOB_ID; sleep 600"
    cli("run", "recovery.max_failures=1", "--run-dir", run, "--", "bash", "-c", script)
    status = wait_for_state(run, "failed")
    wait_until(lambda: not cluster("squeue", "--noheader"), "the job to come back and leave", pause=1)
    assert starts(run) == [0, 0] and "not seen to go on from a checkpoint" in status["detail"]


def test_a_sweep_is_an_array_and_each_rank_knows_its_place(cluster, run, cli):
    show = 'echo {lr} $RANK $LOCAL_RANK $WORLD_SIZE $LOCAL_WORLD_SIZE $GROUP_RANK $SLURMD_NODENAME "$0"'
    cli("run", "--nodes", 2, "--gpus", 2, "--sweep", "lr=1e-3,0.10", "--run-dir", run, "--", "sh", "-c", show, "$(a) b")
    for number, (member, lr) in enumerate(zip(sorted(run.glob("[01]-*")), ("1e-3", "0.10"), strict=True)):
        status = wait_for_state(member, "completed")
        nodes = cluster("scontrol", "show", "hostnames", status["attempts"][0]["nodes"]).split()
        expected = [f"{lr} {rank} {rank % 2} 4 2 {rank // 2} {nodes[rank // 2]} $(a) b\n" for rank in range(4)]
        assert [log_of(member, rank) for rank in range(4)] == expected and status["job_id"].endswith(f"_{number}")


def test_a_broken_script_fails_in_its_first_allocation(cluster, run, orders, cli):
    orders.give("start", "raise", rank=1, once=False)
    assert cli("run", "--nodes", 2, "--run-dir", run, "--", sys.executable, PUPPET).returncode == 0
    status = wait_for_state(run, "failed")
    failure = status["attempts"][-1]["failure"]
    assert (failure["rank"], failure["node"], reasons(run)) == (1, "n2", ["crashed", "crashed"])
    assert failure["traceback"].endswith("ValueError: the puppet broke at start")
    assert cluster.job(status["job_id"], "Restarts") == "0"


def test_with_no_notice_the_warning_passes_unseen_and_slurm_python_stands_for_python(cluster, run, orders, cli):
    orders.give("step-5", "hold")
    python = f"slurm.python={json.dumps(f'env PUPPET_CHECKPOINT={run}/other {sys.executable}')}"
    cli("run", "command.signal=none", python, "--run-dir", run, "--", "python", PUPPET)
    orders.arrival("step-5")
    cluster("scancel", "--signal=USR2", launcher.status(run)["job_id"])
    wait_until(Run(run).keeper_file(1, 0).exists, "the warning")
    orders.release("step-5")
    wait_for_state(run, "completed")
    assert reasons(run) == ["completed"] and "left at step 12 with []" in log_of(run) and (run / "other").exists()
