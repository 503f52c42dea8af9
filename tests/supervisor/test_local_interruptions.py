"""Real signals and faults at local runs."""

import os
import re
import shutil
import signal
import subprocess
import sys

import psutil
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import launcher
from tests.support.runs import (
    TOY,
    assert_same_bits,
    attempts,
    last_checkpoint,
    make_run,
    metrics,
    processes_of,
    start_cli,
)
from tests.support.scripts import ending
from tests.support.waiting import has_ended, wait_until

pytestmark = pytest.mark.slow


def submit(run, *more):
    return start_cli("submit", TOY, "--local", "--run-dir", run, *more)


def start(run, *overrides):
    """As `submit`, without the preflight's import of torch."""
    return start_cli("resume", make_run(run, overrides))


@pytest.mark.long
def test_three_ranks_stopped_in_every_way_end_with_the_same_bits(run, orders, undisturbed, cli):
    """Two ranks would hide a changed order of additions. Steps 4 and 8 end an epoch, so a validation is due."""
    orders.give("step-0", "await_signal")
    command = submit(run, "--procs", 3)
    orders.arrival("step-0")
    second = cli("submit", TOY, "--local", "--run-dir", run, check=False)
    assert second.returncode == 2 and f"already running in process {command.pid}" in second.stderr
    command.send_signal(signal.SIGINT)
    code, output = ending(command)
    assert code == 130 and f"python -m launcher resume {run}" in output

    # One rank only, twice, with its loader workers, in the last batch of an epoch.
    orders.give("step-3", "hold", rank=2)
    command = start_cli("resume", run, "train.workers=2")
    rank = psutil.Process(orders.arrival("step-3"))
    workers = [child for child in rank.children() if not has_ended(child)]  # the trial's may not be reaped yet
    assert len(workers) == 2
    for process in 2 * [rank, *workers]:
        process.send_signal(signal.SIGTERM)
    orders.release("step-3")
    assert ending(command)[0] == 75 and last_checkpoint(run)["loop"]["validation_due"]

    # During the validation that was left over.
    orders.give("validation", "await_signal", rank=1)
    command = start_cli("resume", run, "train.workers=0", "validation.batch_size=1")
    orders.arrival("validation")
    command.send_signal(signal.SIGUSR2)
    assert ending(command)[0] == 75 and last_checkpoint(run)["loop"]["validation_due"]

    # During the save that follows it.
    orders.give("write", "hold")
    orders.give("step-6", "await_signal")
    command = start_cli("resume", run, "train.workers=1", "validation.batch_size=null")
    orders.arrival("write"), orders.arrival("step-6")
    command.send_signal(signal.SIGTERM)
    orders.release("write")
    assert ending(command)[0] == 75

    cli("resume", run)
    assert attempts(run) == [
        (0, 1, "signal"),
        (1, 4, "signal"),
        (4, 4, "signal"),
        (4, 7, "signal"),
        (7, 12, "completed"),
    ]
    assert_same_bits(run, undisturbed(3))
    assert [line["step"] for line in metrics(run) if "val/points/loss" in line] == [4, 8, 12]
    assert "is done" in cli("resume", run).stdout and len(attempts(run)) == 5
    assert not processes_of(run)


def test_cancel_saves_a_local_run(run, orders, cli):
    orders.give("step-5", "await_signal")
    command = start(run)
    orders.arrival("step-5")
    cli("cancel", run)
    assert ending(command)[0] == 75
    assert (launcher.status(run)["state"], attempts(run)) == ("cancelled", [(0, 6, "cancelled")])


def test_the_same_error_twice_fails_with_the_real_traceback(run, orders, cli):
    orders.give("step-5", "raise", rank=1, once=False)
    code, _ = ending(submit(run, "--procs", 2, "checkpoint.every_steps=2"))
    assert code == 1 and attempts(run) == [(0, 5, "crashed"), (5, 5, "crashed")]
    shown = cli("status", run).stdout
    assert "failed" in shown and f"on rank 1 (node {os.uname().nodename}) after step 5" in shown
    assert "ValueError: the toy broke at step-5" in shown and "closed by peer" not in shown
    assert "toy.py" in shown and "loop.py" not in shown
    assert not processes_of(run)


@pytest.mark.long
def test_the_watchdog_restarts_a_stuck_loader_and_dumps_its_stack(run, orders, undisturbed):
    orders.give("step-0", "hold")
    command = start(run, "train.workers=2", "recovery.hang_timeout=10s")
    orders.arrival("step-0")  # during start-up the watchdog would wait for minutes
    orders.give("sample", "hold")
    orders.release("step-0")
    code, _ = ending(command)
    assert code == 0 and [reason for *_, reason in attempts(run)] == ["hung", "completed"]
    log = (run / "logs" / "rank-0.log").read_text()
    frames = [line for line in log.splitlines() if "  File " in line]
    assert [line for line in frames if not re.fullmatch(r'  File "[^"]+", line \d+ in \S+', line)] == []
    _, rank, *workers = log.split("Stacks of ")
    assert rank.startswith("the rank") and "in _next_data" in rank and "in _worker_loop" not in rank
    assert [stacks.count("in _worker_loop") for stacks in workers] == [1, 1]
    assert any("in reach" in stacks for stacks in workers)
    assert_same_bits(run, undisturbed(1))
    assert not processes_of(run)


@pytest.mark.long
def test_kill_during_a_save_and_damaged_checkpoints(run, orders, undisturbed, cli):
    orders.give("step-8", "hold")
    orders.give("step-10", "hold")
    only_regular = "recovery={checkpoints: false, survivors_save: false}"
    command = start(run, "resources.procs=3", "checkpoint.every_steps=3", only_regular)
    orders.arrival("step-8")
    wait_until((run / "checkpoints" / "step-000000006.pt").exists, "a checkpoint")
    orders.give("write", "hold")
    orders.release("step-8")
    orders.arrival("step-10")
    newest = run / "checkpoints" / "step-000000006.pt"
    data = bytearray(newest.read_bytes())
    data[data.index(last_checkpoint(run)["model"]["head.weight"].numpy().tobytes())] ^= 1
    newest.write_bytes(data)
    os.kill(orders.arrival("write"), signal.SIGKILL)
    assert ending(command)[0] == 0
    assert [(start, reason) for start, _, reason in attempts(run)] == [(0, "killed"), (3, "completed")]
    for rank in range(3):
        assert (
            "step-000000006.pt was damaged, so the run fell back to step 3"
            in (run / "logs" / f"rank-{rank}.log").read_text()
        )
    assert "fell back to step 3" in cli("status", run).stdout
    assert not list((run / "checkpoints").glob(".*"))
    assert_same_bits(run, undisturbed(3))
    assert launcher.status(run)["seconds"]["repeated work"] > 0

    board = EventAccumulator(str(run / "tensorboard")).Reload()
    assert [point.step for point in board.Scalars("train/loss")] == [line["step"] for line in metrics(run)]
    assert [picture.step for picture in board.Images("val/points/errors")] == [4, 8, 12]


def test_a_step_that_is_not_finite_on_one_rank_updates_none(run, orders):
    for step, fault in enumerate(["nan", "infinite_term", "infinite_gradient"], 1):
        orders.give(f"step-{step}", fault, rank=step % 2)
    for step in range(6, 12):
        orders.give(f"step-{step}", "infinite_term", rank=1)
    code, output = ending(
        start(run, "resources.procs=2", "checkpoint={every_steps: 1, keep: 20}", "recovery.max_nonfinite_steps=4")
    )
    assert code == 1 and "At step 10, the loss 'small' has not been finite for 4 steps" in output
    assert "Step 4 was skipped: the gradients' norm is not finite" in output and len(attempts(run)) == 1
    first, skipped, later = (
        torch.load(run / "checkpoints" / f"step-{step:09}.pt", weights_only=True)["model"] for step in (1, 4, 5)
    )
    torch.testing.assert_close(skipped, first, rtol=0, atol=0)
    assert not torch.equal(later["head.weight"], first["head.weight"])
    assert all(value.isfinite().all() for value in later.values())


FILL_THE_DISK = """
mount -t tmpfs -o size=16m tmpfs "$1" || exit 99
"$2" -m launcher submit "$3" --local --procs 2 --run-dir "$1/run" checkpoint.every_steps=4 & command=$!
until [ -e "$TOY_ORDERS/step-5.arrived" -a -e "$1/run/checkpoints/step-000000004.pt" ]; do
    kill -0 $command && sleep 0.1 || exit 98
done
cat /dev/zero >"$1/filler"
rm "$TOY_ORDERS/step-5.arrived"
wait $command; echo "exit code $?"
"$2" -m launcher status "$1/run"
rm "$1/filler"
"$2" -m launcher resume "$1/run" && cp -r "$1/run" "$4"
"""


def test_a_full_disk(tmp_path, run, orders, undisturbed):
    (small := tmp_path / "small").mkdir()
    namespace = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*namespace, "true"]).returncode:
        pytest.skip("this user cannot mount a small file system")
    orders.give("step-5", "hold")
    script = [*namespace, "bash", "-c", FILL_THE_DISK, "-", small, sys.executable, TOY, run]
    done = subprocess.run(script, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert "exit code 1" in done.stdout and "is full. Earlier checkpoints are whole" in done.stdout, done.stdout
    assert [(start, reason) for start, _, reason in attempts(run)] == [(0, "error"), (4, "completed")]
    assert_same_bits(run, undisturbed(2))
