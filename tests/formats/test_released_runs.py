"""Runs that the first release stopped, queued or still supervises go on under today's code."""

import json
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch

from tests.formats.examples import STORED, copy_site, finding, queue
from tests.support.runs import attempts, last_checkpoint, metrics, wait_for_state
from tests.support.waiting import wait_until

CHECKOUT = Path(__file__).parents[2]

pytestmark = pytest.mark.slow


def learning_curve(run):
    return [{key: value for key, value in line.items() if not key.startswith("speed/")} for line in metrics(run)]


def test_a_stopped_three_rank_run_ends_at_the_stored_result_and_with_the_bits_of_the_release(
    site, cli, tmp_path, request
):
    """BatchNorm, dropout, AdamW, uneven micro-batches, clipping and a callback's state, from the middle of an epoch."""
    run = site / "stopped"
    cli("resume", run)
    assert attempts(run) == [(0, 5, "signal"), (5, 10, "completed")]
    stored = json.loads((STORED / "stopped-results.json").read_text())
    assert json.loads((run / "results.json").read_text()) == pytest.approx(stored, rel=1e-4)

    # Bits differ between processors, so the release must run here too.
    reference = copy_site(tmp_path / "reference") / "stopped"
    cli("resume", reference, env=finding(request.getfixturevalue("release")))
    ours, theirs = last_checkpoint(run), last_checkpoint(reference)
    torch.testing.assert_close(ours["model"], theirs["model"], rtol=0, atol=0)
    moments = [state["optimizers"]["default"]["optimizer"]["state"] for state in (ours, theirs)]
    torch.testing.assert_close(*moments, rtol=0, atol=0)
    assert ours["callbacks"] == theirs["callbacks"] == [{"calls": 10}]
    for line, expected in zip(learning_curve(run), learning_curve(reference), strict=True):
        assert {key: line[key] for key in expected} == pytest.approx(expected, rel=1e-9)


def test_a_snapshot_of_the_released_occupancy_job_trains_on(site, cli, release):
    run = site / "flow"
    shutil.copytree(release / "jobs", run / "code" / "jobs")  # as `submit` left it; too large to store
    cli("resume", run, "train.steps=2")
    assert attempts(run) == [(0, 1, "completed"), (1, 2, "completed")]


@pytest.mark.slurm
def test_queued_jobs_start_and_complete(site, cluster):
    """One is a user's. The other is the doctor's, whose config names a class inside launcher."""
    [probe] = site.glob("runs/doctor-*")
    assert json.loads((probe / "config.json").read_text())["job"] == "launcher.training.probe:Probe"
    lengths = {site / "queued": 10, probe: 1}
    for run in lengths:
        queue(cluster, run)
    for run, steps in lengths.items():
        wait_for_state(run, "completed")
        assert attempts(run) == [(0, steps, "completed")]


@pytest.fixture
def installed(tmp_path, release):
    """A link to the released code, which `upgrade_and_kill_the_rank` turns to today's."""
    link = tmp_path / "installed"
    link.symlink_to(release)
    return link


def upgrade_and_kill_the_rank(installed, run):
    def find_rank():
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                # A rank is a fork of its keeper.
                words = process.cmdline()
                is_rank = words[1:5] == ["-P", "-u", "-m", "launcher.backends.keeper"]
                if is_rank and process.environ()["LAUNCHER_RUN"] == str(run) and process.parent().cmdline() == words:
                    return process
        return None

    rank = wait_until(find_rank, "the first rank")
    rank.suspend()  # so that it imports nothing of the new code
    installed.unlink()
    installed.symlink_to(CHECKOUT)
    rank.kill()


def test_a_released_supervisor_restarts_a_local_rank_in_todays_code(run, installed):
    shutil.copytree(STORED.with_name("run-format-1"), run)
    command = [sys.executable, "-P", "-m", "launcher", "resume", run]
    with subprocess.Popen(command, env=finding(installed), cwd=run.parent) as supervisor:
        upgrade_and_kill_the_rank(installed, run)
    assert supervisor.returncode == 0
    assert attempts(run)[2:] == [(6, 6, "killed"), (6, 12, "completed")]


@pytest.mark.slurm
def test_a_released_supervisor_restarts_a_slurm_rank_in_todays_code(site, cluster, installed):
    run = site / "queued"
    job = queue(cluster, run, code=installed)
    upgrade_and_kill_the_rank(installed, run)
    wait_for_state(run, "completed")
    assert attempts(run) == [(0, 0, "killed"), (0, 10, "completed")]
    assert cluster.job(job, "Restarts") == "0"  # a requeue would have started today's supervisor
