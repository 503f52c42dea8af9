"""The cells of the manual's table of guarantees that test_every_way.py and test_loops.py leave."""

from dataclasses import replace
from itertools import pairwise

import pytest

import launcher
from tests.contract.commands import STOPPED, command
from tests.contract.programs.common import BATCH
from tests.contract.trials import JOB, LENGTH, LIGHTNING, LOOP, TRAINER, Program, Trial
from tests.support.runs import wait_for_state
from tests.support.waiting import wait_until

pytestmark = pytest.mark.long

SCRIPT = Program("script.py", ranks=2)
SAVE_EVERY = 4


def settings(way):
    """No recovery checkpoint can hide a lost step."""
    saving = ["recovery.checkpoints=false", f"checkpoint.every_steps={SAVE_EVERY}"]
    return [*(saving if way.file != SCRIPT.file else []), "recovery.max_failures=20"]


def starts(trial):
    """The finished steps that each later attempt went on from, by the program's own count."""
    steps = trial.computed()
    return [now - 1 for before, now in pairwise(steps) if now <= before]


def assert_went_on(trial, steps, loses_none):
    """`steps` are those in which the faults came. A checkpoint may still have been on its way to the disk."""
    assert len(starts(trial)) >= len(steps)  # a busy machine may seem to hang at other steps too
    for step in steps:
        saved = (step - 1) // SAVE_EVERY * SAVE_EVERY
        assert {step - 1} & {*starts(trial)} if loses_none else {step - 1, saved, saved - SAVE_EVERY} & {*starts(trial)}


@pytest.mark.parametrize("way", [SCRIPT, JOB, LIGHTNING, TRAINER], ids=str)
def test_an_exception_a_kill_and_a_hang(way, oracles, tmp_path):
    trial = Trial(way, tmp_path)
    trial.start(
        *settings(way), "recovery.hang_timeout=10s", faults="raise:1:forward:7 kill:1:forward:11 hang:1:forward:15"
    )
    assert_went_on(trial, [7, 11, 15], loses_none=way.is_job)
    trial.assert_ends_as(oracles.plain(way))


@pytest.mark.parametrize("way", [SCRIPT, JOB, LIGHTNING, TRAINER, Program("job.yaml train.parallel=fsdp")], ids=str)
def test_faults_during_an_update(way, oracles, tmp_path):
    trial = Trial(way, tmp_path)
    faults = "raise:0:optimizer:7 kill:1:optimizer:11 hang:1:optimizer:14"
    trial.start(*settings(way), "recovery.hang_timeout=10s", faults=faults)
    assert all((trial.out / fault).exists() for fault in faults.split())
    assert max(map(trial.computed().count, range(1, SAVE_EVERY + 1))) <= 2
    trial.assert_ends_as(oracles.plain(way))


@pytest.mark.slurm
@pytest.mark.parametrize("way", [SCRIPT, JOB, LIGHTNING, TRAINER], ids=str)
def test_a_lost_node(way, cluster, oracles, tmp_path, cli):
    trial, fault = Trial(way := replace(way, ranks=2), tmp_path), "hang:1:forward:11"
    cli(*trial.words(*settings(way), "--nodes", 2), cwd=trial.project, env=trial.environment(fault))
    wait_until((trial.out / fault).exists, "the rank on n2 to reach its step")
    wait_until(lambda: trial.computed()[-1] == 11, "the other")
    cluster.kill_node("n2")
    wait_for_state(trial.run, "completed")
    assert_went_on(trial, [11], loses_none=way.is_job)
    trial.assert_ends_as(oracles.plain(way))


def test_a_lone_script_saves_at_a_notice_and_goes_on_from_its_last_save_after_a_kill(oracles, tmp_path, cli):
    trial = Trial(way := replace(SCRIPT, ranks=1), tmp_path)
    variables = trial.environment("term:0:forward:6")  # for a real Python, whose signals its keeper can see
    assert (
        cli(*trial.words("--local", "--procs", 1), cwd=trial.project, env=variables, check=False).returncode == STOPPED
    )
    trial.resume(faults="kill:0:forward:11")
    assert trial.computed() == [*range(1, 12), *range(9, LENGTH + 1)]
    trial.assert_ends_as(oracles.plain(way))


@pytest.mark.parametrize("way", [JOB, LOOP, Program("fit.py stateless"), TRAINER], ids=str)
def test_a_resume_on_another_number_of_ranks_repeats_no_step(way, tmp_path):
    """The Trainer's own sampler cannot share out the rest of an epoch, so that stops at an epoch's end."""
    trial, step = Trial(replace(way, ranks=2), tmp_path), 5 if way == TRAINER else 7
    trial.start(f"checkpoint.every_steps={step}", faults=f"term:0:forward:{step}", code=STOPPED)
    command("resume", trial.run, "--procs", 1, cwd=trial.project, **trial.variables | {"RANKS": 1, "BATCH": 2 * BATCH})
    assert trial.computed() == list(range(1, LENGTH + 1))
    assert launcher.status(trial.run)["state"] == "completed"
