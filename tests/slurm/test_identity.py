"""A job belongs to one run, and a run to one job."""

import os
import shutil
import subprocess
import sys

import pytest

import launcher
from tests.support.runs import attempts, make_run, wait_for_state
from tests.support.scripts import submit_puppet
from tests.support.waiting import wait_until


@pytest.mark.slurm
@pytest.mark.newer_slurm
@pytest.mark.parametrize("settings", [[], ["slurm.sbatch.comment=my|own"]], ids=["our comment", "the user's"])
def test_cancel_reaches_only_the_runs_own_job(cluster, run, tmp_path, settings):
    job = submit_puppet(run, "slurm.sbatch.hold=true", *settings)
    assert cluster.job(job, "Comment") == (
        "my|own" if settings else f"launcher-{(run / 'identity').read_text().strip()}"
    )
    copy = shutil.copytree(run, tmp_path / "copy")
    launcher.cancel(copy)
    assert (launcher.status(copy)["state"], launcher.status(run)["state"]) == ("stopped", "pending")

    # As after the ids have wrapped around, or on another cluster: a stranger's job has the number.
    stranger = cluster("sbatch", "--hold", "--parsable", "--job-name=run", "--wrap=true")
    record = run / "events" / "submission-0001.jsonl"
    record.write_text((own := record.read_text()).replace(f'"job_id": "{job}"', f'"job_id": "{stranger}"'))
    assert launcher.status(run)["job_id"] == stranger and launcher.status(run)["state"] != "pending"
    launcher.cancel(run)
    assert cluster.job(stranger, "JobState") == cluster.job(job, "JobState") == "PENDING"

    record.write_text(own)
    launcher.cancel(run)
    assert cluster.job(job, "JobState") == "CANCELLED"


@pytest.mark.slurm
def test_a_job_that_squeue_does_not_list_is_still_cancelled_and_saved(cluster, run, orders, monkeypatch):
    """As from the login node of another cluster that shares the file system."""
    orders.give("step-5", "await_signal")
    submit_puppet(run)
    orders.arrival("step-5")
    with monkeypatch.context() as patch:
        patch.setattr("launcher.slurm.status.list_queue", lambda job_ids, are_mine: {})
        launcher.cancel(run)
    wait_for_state(run, "cancelled")
    assert attempts(run) == [(0, 6, "cancelled")]


@pytest.mark.slurm
def test_a_job_whose_run_is_replaced_ends_and_leaves_the_new_one_alone(cluster, run, orders):
    orders.give("step-5", "hold")
    old = submit_puppet(run)
    orders.arrival("step-5")
    shutil.rmtree(run)
    submit_puppet(run, "slurm.sbatch.hold=true")
    wait_until(lambda: cluster.job(old, "JobState") not in ("RUNNING", "COMPLETING"), "the old job to end")
    assert (launcher.status(run)["state"], attempts(run)) == ("pending", [])
    assert not list(run.glob("events/attempt-*")) and not (run / "puppet.ckpt").exists()


@pytest.mark.slow
def test_cancel_saves_a_torchrun_worker_on_another_host(run, orders):
    orders.give("step-5", "await_signal")
    variables = os.environ | {"TORCHELASTIC_RUN_ID": "none", "RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
    with subprocess.Popen([sys.executable, "-m", "launcher", "worker", make_run(run)], env=variables):
        orders.arrival("step-5")
        record = run / "events" / "submission-0001.jsonl"
        record.write_text(record.read_text().replace('"host": "', '"host": "another-'))
        launcher.cancel(run)
    assert (launcher.status(run)["state"], attempts(run)) == ("cancelled", [(0, 6, "cancelled")])
