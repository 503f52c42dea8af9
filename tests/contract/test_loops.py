"""What a hand-written loop is promised beyond the other ways: no step lost to a fault, FSDP, and any way to end."""

import ipaddress
import json
from dataclasses import replace

import pytest

import launcher
from launcher.runs.directory import Run
from tests.contract.commands import STOPPED, assert_same_bits, attempts, command, curves, exported
from tests.contract.test_every_way import stop_twice
from tests.contract.trials import LENGTH, LOOP, Program, Trial
from tests.support.runs import wait_for_state
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

long, two_gpus = pytest.mark.long, [pytest.mark.gpu, pytest.mark.two_gpus]

# Only survivors save, so no recovery checkpoint can hide a lost step.
SURVIVORS = ("recovery.checkpoints=false", "recovery.max_failures=20", "log.every_steps=2")
HABITS = [
    "ema scaler clip counts-first",
    "two-optimizers views",
    "accumulate no-sync",
    "own-optimizer steps",
    "accumulate scaler fork",
    "wide ema stateful",
    "zero-first scaler overflows",
    "two-optimizers slow-head",
]


def through_faults(program, faults, oracles, folder, *settings):
    """Returns the step from which each later attempt went on."""
    trial = Trial(program, folder)
    trial.start(*SURVIVORS, *settings, faults=faults)
    assert [fault for fault in faults.split() if not (trial.out / fault).exists()] == []
    trial.assert_ends_as(oracles.plain(program))
    assert_logs_the_losses_of(trial, oracles.plain(program))
    return [start for start, _, _ in attempts(trial.run)[1:]]


def assert_logs_the_losses_of(trial, plain):
    """Each line has the mean over the ranks and over the steps since the line before."""
    ranks = range(trial.program.ranks)
    losses, done = [plain.observed("final", rank)["sums"]["history"] for rank in ranks], 0
    for line in (line for line in curves(trial.run) if "loss" in line):
        values = [loss for rank in ranks for loss in losses[rank][done : line["step"]]]
        assert line["loss"] == pytest.approx(sum(values) / len(values), rel=1e-6), line
        done = line["step"]
    assert done == LENGTH


def loop(device="cpu", habits=""):
    return Program(f"loop.py {habits}".strip(), 3 if device == "cpu" else 2, device)


DEVICES = ["cpu", pytest.param("cuda", marks=two_gpus)]


@pytest.mark.parametrize("device", DEVICES)
def test_no_finished_step_is_lost_when_a_rank_is_killed_or_raises(device, oracles, tmp_path):
    faults = "kill:0:forward:3 raise:1:forward:6 kill:1:start:9 raise:0:forward:13"
    assert through_faults(loop(device), faults, oracles, tmp_path) == [2, 5, 8, 12]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[*two_gpus, long])])
@pytest.mark.parametrize(
    "faults",
    ["freeze:0:forward:4 hang:1:forward:8", pytest.param("hang:0:start:4 freeze:1:start:8", marks=long)],
)
def test_no_finished_step_is_lost_when_a_rank_freezes(device, faults, oracles, tmp_path):
    starts = through_faults(loop(device), faults, oracles, tmp_path, "recovery.hang_timeout=5s")
    assert {3, 7} <= set(starts)  # a busy machine may seem to hang at other steps too


@long
@pytest.mark.parametrize("habits", HABITS)
def test_other_habits_lose_no_update_either(habits, oracles, tmp_path):
    """Each fault comes in the step after an update, also where gradients accumulate over three."""
    faults = "kill:2:forward:4 raise:0:forward:7 kill:0:start:10 raise:1:start:13"
    assert through_faults(loop(habits=habits), faults, oracles, tmp_path) == [3, 6, 9, 12]


LATE_FAULTS = [
    "kill:1:backward:3 raise:0:backward:5 kill:0:updated:6 raise:2:updated:9 raise:1:end:12 kill:2:end:14",
    "raise:1:validation:5 kill:0:forward:8 kill:2:validation:10 raise:0:forward:11 raise:0:validation:15",
]


@pytest.mark.parametrize(
    ("habits", "faults"),
    [
        ("own-optimizer steps", "raise:0:update:3 kill:1:update:6 raise:2:end:9"),
        *(pytest.param(habits, LATE_FAULTS[0], marks=long) for habits in HABITS),
        *(pytest.param(habits, LATE_FAULTS[1], marks=long) for habits in HABITS if "steps" not in habits),
    ],
)
def test_a_fault_at_any_other_moment_may_cost_steps_but_changes_no_bit(habits, faults, oracles, tmp_path):
    starts = through_faults(loop(habits=habits), faults, oracles, tmp_path, "checkpoint.every_steps=4")
    assert len(starts) == len(faults.split())


def test_a_lone_rank_that_raises_saves_its_last_finished_step(oracles, tmp_path):
    program = Program("loop.py ema scaler clip counts-first", ranks=1)
    assert through_faults(program, "raise:0:forward:3 raise:0:backward:8", oracles, tmp_path) == [2, 7]


@long
@pytest.mark.slurm
def test_no_finished_step_is_lost_with_a_node(cluster, oracles, tmp_path, cli):
    trial = Trial(program := replace(LOOP, ranks=4), tmp_path)
    fault = "hang:3:forward:8"
    cli(*trial.words(*SURVIVORS, "--nodes", 2, "--procs", 2), cwd=trial.project, env=trial.environment(fault))
    wait_until((trial.out / fault).exists, "a rank of n2 to reach its step")
    cluster.kill_node("n2")
    wait_for_state(trial.run, "completed")
    assert attempts(trial.run)[-1] == (7, LENGTH, "completed")
    trial.assert_ends_as(oracles.plain(program))


@long
@pytest.mark.slurm
def test_a_survivor_saves_unasked_when_the_supervisors_node_falls_silent(cluster, oracles, tmp_path, cli):
    """A power cut closes no connection, and once SLURM has noticed it, the other ranks are killed at once."""
    trial, fault = Trial(program := replace(LOOP, ranks=2), tmp_path), "freeze:0:forward:8"
    cli(*trial.words(*SURVIVORS, "--nodes", 2), cwd=trial.project, env=trial.environment(fault))
    wait_until((trial.out / fault).exists, "the rank on n1 to reach its step")
    wait_until(Run(trial.run).checkpoint(7).exists, "the other's save", 120)
    cluster.kill_node("n1")
    wait_for_state(trial.run, "completed")
    assert attempts(trial.run)[-1] == (7, LENGTH, "completed")
    trial.assert_ends_as(oracles.plain(program))


@pytest.mark.parametrize("device", DEVICES)
def test_under_fsdp_a_stop_or_a_kill_changes_no_bit_and_export_gives_whole_weights(device, oracles, tmp_path):
    trial = stop_twice(Trial(program := loop(device, "fsdp clip"), tmp_path))
    trial.resume(faults="kill:1:forward:9")
    trial.assert_ends_as(plain := oracles.plain(program))
    assert_same_bits(exported(trial.run), plain.observed("final")["weights"])
    assert_same_bits(exported(trial.run, "--best"), plain.observed("step-5")["weights"])


@pytest.mark.parametrize(
    "habits", ["break steps", *(pytest.param(each, marks=long) for each in ("break", "break steps fsdp"))]
)
def test_after_break_export_gives_the_weights_that_the_script_ended_with(habits, tmp_path):
    trial = Trial(replace(loop(habits=habits), ranks=2), tmp_path)
    trial.start("checkpoint.every_steps=3")
    assert launcher.status(trial.run)["state"] == "completed"
    assert_same_bits(exported(trial.run), trial.observed("final")["weights"])


@pytest.mark.parametrize("start", ["spawn", *(pytest.param(each, marks=long) for each in ("fork", "forkserver"))])
def test_it_saves_when_the_loaders_workers_get_the_signal_too(start, oracles, tmp_path, cli):
    """The first attempt has a real Python, whose workers are its own children however they start."""
    trial = Trial(Program(f"loop.py {start}", ranks=1), tmp_path)
    variables = trial.environment("term-all:0:forward:2")
    done = cli(*trial.words("--local", "recovery.checkpoints=false"), cwd=trial.project, env=variables, check=False)
    assert (done.returncode, attempts(trial.run)) == (STOPPED, [(0, 2, "signal")]), done.stdout + done.stderr
    trial.resume()
    assert trial.computed() == list(range(1, LENGTH + 1))
    trial.assert_ends_as(oracles.plain(Program("loop.py fork", ranks=1)))


LISTS_ITS_SOCKETS = """
import json, os, pathlib, sys, psutil, torch.distributed as dist, launcher

if sys.argv[1] == "before":
    dist.init_process_group("gloo")
session = launcher.Session(sums={})
if sys.argv[1] == "after":
    dist.init_process_group("gloo")
torchs_port = int(os.environ["MASTER_PORT"]) if dist.is_initialized() else None
for step in session.steps(3):
    if step == 2:
        listening = [each.laddr for each in psutil.Process().net_connections() if each.status == "LISTEN"]
        addresses = [each.ip for each in listening if each.port != torchs_port]
        pathlib.Path(f"listening-{os.environ['RANK']}").write_text(json.dumps(addresses))
"""


@pytest.mark.parametrize("group", ["never", "before", "after"])
def test_with_local_nothing_listens_beyond_loopback(group, run, tmp_path):
    """But for the store of a script's own `init_process_group`, which torch opens as it does without launcher."""
    (tmp_path / "train.py").write_text(LISTS_ITS_SOCKETS)
    command("run", "--local", "--procs", 2, "--run-dir", run, "--", "python", "train.py", group, cwd=tmp_path)
    addresses = [each for rank in (0, 1) for each in json.loads((tmp_path / f"listening-{rank}").read_text())]
    assert addresses and [each for each in addresses if not ipaddress.ip_address(each).is_loopback] == []
