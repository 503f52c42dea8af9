"""Is it stuck, and where?"""

import os
import signal
import sys
import time
from pathlib import Path

import pytest

import launcher
from launcher.runs.directory import Run
from launcher.runs.history import Attempt, History, Submission
from launcher.supervisor.status import Status
from tests.support.runs import assert_same_bits, make_run, start_cli, wait_for_state
from tests.support.scripts import ending, log_of, reasons, start_run, write_files
from tests.support.waiting import wait_until

WAITS = """import os, time
def until_released():
    while not os.path.exists("released"): time.sleep(0.05)
def load():
    until_released()
print(os.getpid())
if os.environ["RANK"] == "2":
    load()
until_released()
"""
IN_A_SHELL = ("--", "bash", "-c", f"{sys.executable} train.py 2>&1 | cat")


def check_stacks_of_four(run, cli):
    wait_until(lambda: all(log_of(run, rank) for rank in range(4)), "the ranks")
    odd, others = cli("stacks", run).stdout.split("\n\n")
    assert odd.startswith("Rank 2 on ") and "\n  train.py:5 in load" in odd
    assert others.startswith("Ranks 0-1, 3 on ") and "train.py:9 in <module>" in others


@pytest.mark.slow
def test_the_odd_rank_of_an_unchanged_script_comes_first_and_the_run_goes_on(run, cli, tmp_path):
    write_files(tmp_path, {"train.py": WAITS})
    command = start_run(run, "--procs", 4, *IN_A_SHELL)
    try:
        check_stacks_of_four(run, cli)
        assert "rank 0's last came" in cli("status", run).stdout
        os.kill(int(log_of(run, 1)), signal.SIGSTOP)
        shown = cli("stacks", run, "--rank", 1).stdout
        os.kill(int(log_of(run, 1)), signal.SIGCONT)
        assert shown == f"Rank 1 on {os.uname().nodename}:\n  stopped by a signal\n"
        assert "has the ranks 0 to 3" in cli("stacks", run, "--rank", 4, check=False).stderr
    finally:
        (tmp_path / "released").touch()
    assert ending(command)[0] == 0 and reasons(run) == ["completed"] and log_of(run, 2).strip().isdigit()
    assert "is completed, so it has no stacks" in cli("stacks", run, check=False).stderr


@pytest.mark.slurm
def test_stacks_come_from_every_node(cluster, run, cli, tmp_path):
    write_files(tmp_path, {"train.py": WAITS})
    cli("run", "--nodes", 2, "--procs", 2, "--run-dir", run, *IN_A_SHELL)
    check_stacks_of_four(run, cli)
    (tmp_path / "released").touch()
    assert len(wait_for_state(run, "completed")["attempts"]) == 1


@pytest.mark.slow
def test_the_watchdog_leaves_an_unchanged_scripts_stack_in_its_log(run, tmp_path):
    write_files(
        tmp_path, {"train.py": "import os, time\nprint()\ntime.sleep(600 * (os.environ['LAUNCHER_ATTEMPT'] == '1'))"}
    )
    assert ending(start_run(run, "recovery.hang_timeout=1s", "--", sys.executable, "train.py"))[0] == 0
    assert 'train.py", line 3 in <module>' in log_of(run)


@pytest.mark.parametrize(
    ("step_seconds", "silence", "is_stalled"), [(0.1, 5, False), (0.1, 15, True), (60, 300, False), (60, 700, True)]
)
def test_the_eta_goes_after_a_silence_far_beyond_the_usual(step_seconds, silence, is_stalled):
    last = time.time() - silence
    steps = {"start_step": 0, "end_step": 100, "saved_step": 0, "total_steps": 200}
    attempt = Attempt(1, 1, seconds={"compute": 100 * step_seconds}, step_time=last, report_time=last, **steps)
    found = Status(Run(Path("run")), History([Submission(1)], [attempt]), "running").as_dict()
    assert (found["eta_seconds"] is None) == is_stalled and silence <= found["seconds_since_step"] < silence + 5


LOOP = """import os, time, torch, torch.distributed as dist, launcher
from torch.utils.data import DataLoader

class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 160
    def __getitem__(self, index):
        while index == 80 and os.environ["RANK"] == "2" and not os.path.exists("released"): time.sleep(0.05)
        time.sleep(0.02 + float(os.environ.get("SLOW", 0)) * (os.environ["RANK"] == "1"))
        return torch.full([2], index / 100 + int(os.environ["RANK"]))

dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
session = launcher.Session(model=model, optimizer=optimizer)
for epoch in session.epochs(1):
    for batch in session.batches(DataLoader(Data(), 2, num_workers=1)):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
print("weights", model.module.weight.tolist())
dist.destroy_process_group()
"""


@pytest.mark.slow
@pytest.mark.long
def test_a_rank_that_is_stuck_in_its_loader_is_named_and_the_run_goes_on_to_the_same_bits(run, cli, tmp_path):
    write_files(tmp_path, {"train.py": LOOP})
    command = start_run(run, "--procs", 4, "--", sys.executable, "train.py")
    try:
        wait_until(lambda: "nothing has moved" in cli("status", run, check=False).stdout, "the stall", 300, pause=2)
        assert launcher.status(run)["eta_seconds"] is None
        odd, others, worker = cli("stacks", run).stdout.split("\n\n")
    finally:
        (tmp_path / "released").touch()
    assert odd.startswith("Rank 2 on") and others.startswith("Ranks 0-1, 3 on")
    assert worker.startswith("1 loader worker of rank 2") and worker.endswith("train.py:8 in __getitem__\n")
    assert ending(command)[0] == 0 and reasons(run) == ["completed"]
    assert ending(start_run(other := tmp_path / "other", "--procs", 4, "--", sys.executable, "train.py"))[0] == 0
    assert log_of(run).partition("weights [")[2] == log_of(other).partition("weights [")[2] != ""
    assert "last to arrive" not in (launcher.status(other)["advice"] or "")


@pytest.mark.slow
@pytest.mark.long
def test_a_rank_that_is_always_last_is_named(run, tmp_path, monkeypatch):
    write_files(tmp_path, {"train.py": LOOP})
    monkeypatch.setenv("SLOW", "0.1")
    assert ending(start_run(run, "--procs", 2, "--", sys.executable, "train.py"))[0] == 0
    assert launcher.status(run)["advice"].startswith("rank 1 is the last to arrive")


@pytest.mark.slow
@pytest.mark.long
def test_a_jobs_stack(run, orders, cli, undisturbed):
    orders.give("step-6", "hold")
    command = start_cli("resume", make_run(run, {}))
    orders.arrival("step-6")
    shown = cli("stacks", run).stdout
    orders.release("step-6")
    assert shown.startswith("Rank 0 on") and "toy.py:" in shown and ending(command)[0] == 0
    assert_same_bits(run, undisturbed(1))
