"""Each way in which SLURM takes a job away, on real daemons."""

import os
import signal
import sys
import time

import pytest
import submitit

import launcher
from launcher.slurm.commands import SlurmError
from tests.support.cluster import Cluster
from tests.support.runs import TOY, assert_same_bits, attempts, processes_of, wait_for_state
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slurm


def submit(run, *overrides, nodes=1, **flags):
    launcher.submit(TOY, overrides, run_dir=run, nodes=nodes, **flags)
    return launcher.status(run)["job_id"]


def assert_came_back_once(run, reason, reference):
    """It was interrupted in its sixth step, saved that step, and repeated none."""
    wait_for_state(run, "completed")
    assert attempts(run) == [(0, 6, reason), (6, 12, "completed")]
    assert_same_bits(run, reference)
    assert not processes_of(run)


def shorten_this_allocation(cluster, job, minutes):
    """A short limit from the start would race with start-up on a busy machine. Returns after the requeue."""
    cluster("scontrol", "update", f"JobId={job}", f"TimeLimit={minutes}")
    wait_until(lambda: cluster.job(job, "Restarts") == "1", "the requeue", pause=0.5)
    cluster("scontrol", "update", f"JobId={job}", "TimeLimit=60")


def test_scontrol_requeue_of_a_two_node_job(cluster, run, orders, undisturbed, cli):
    orders.give("step-5", "await_signal", rank=1)
    job = submit(run, "train.workers=1", nodes=2)
    orders.arrival("step-5")
    refused = cli("resume", run, check=False)
    assert refused.returncode == 2 and f"already running as job {job}" in refused.stderr
    cluster("scontrol", "requeue", job)
    followed = cli("logs", run, "--follow").stdout
    assert_came_back_once(run, "requeued", undisturbed(2))
    assert "Stopped at step 6" in followed and "Completed at step 12" in followed and "\x1b" not in followed
    assert launcher.status(run)["seconds"]["queued"] > 0


@pytest.mark.parametrize("partition", ["main", "grace", "cancel", "cancel-grace"])
def test_preemption(cluster, run, orders, undisturbed, partition):
    orders.give("step-5", "await_signal")
    submit(run, partition=partition)
    orders.arrival("step-5")
    cluster.preempt()
    assert_came_back_once(run, "preempted", undisturbed(1))


def test_preemption_with_the_user_signal(tmp_path, orders, undisturbed, monkeypatch):
    option = "SlurmctldParameters=preempt_send_user_signal"
    with Cluster(option) as cluster:
        for name, value in cluster.environment.items():
            monkeypatch.setenv(name, value)
        runs = [tmp_path / partition for partition in ("main", "grace", "cancel", "cancel-grace")]
        for run in runs:
            orders.give("step-5", "await_signal")
            submit(run, partition=run.name)
            orders.arrival("step-5")
            cluster.preempt()
            assert_came_back_once(run, "preempted", undisturbed(1))
        assert "SIGUSR2" in (tmp_path / "grace" / "events" / "attempt-0001.rank-0.jsonl").read_text()


def test_time_limit_warnings_requeue_without_a_cap_while_there_is_progress(cluster, run, orders, undisturbed):
    """The first warning is SLURM's own, and comes during start-up."""
    orders.give("start", "await_signal", rank=2)
    orders.give("step-5", "await_signal", rank=1)
    job = submit(run, "recovery.max_failures=1", "slurm.sbatch.signal=USR2@290", nodes=3)
    orders.arrival("start")
    shorten_this_allocation(cluster, job, minutes=5)
    orders.arrival("step-5")
    cluster("scancel", "--signal=USR2", job)
    wait_for_state(run, "completed")
    assert attempts(run) == [(0, 1, "time_limit"), (1, 6, "time_limit"), (6, 12, "completed")]
    assert_same_bits(run, undisturbed(3))


def test_the_time_limit_with_no_warning(cluster, run, orders, undisturbed):
    orders.give("step-5", "await_signal")
    job = submit(run, "slurm.sbatch.signal=null")
    orders.arrival("step-5")
    shorten_this_allocation(cluster, job, minutes=1)
    assert_came_back_once(run, "time_limit", undisturbed(1))


@pytest.mark.parametrize("command", ["scancel", "launcher cancel"])
def test_a_cancelled_job_saves_and_stays_cancelled(cluster, run, orders, undisturbed, cli, command):
    orders.give("step-5", "await_signal")
    job = submit(run)
    orders.arrival("step-5")
    cluster("scancel", job) if command == "scancel" else cli("cancel", run)
    assert wait_for_state(run, "cancelled")["step"] == 6
    wait_until(lambda: cluster.job(job, "JobState") != "COMPLETING", "the job to end")
    assert cluster.job(job, "JobState") == "CANCELLED"
    cli("resume", run)
    assert_came_back_once(run, "cancelled", undisturbed(1))


def test_scancel_during_the_grace_time_is_not_taken_for_the_preemption(cluster, run, orders):
    orders.give("step-5", "hold")
    job = submit(run, partition="grace")
    orders.arrival("step-5")
    cluster.preempt()
    wait_until(lambda: cluster.job(job, "PreemptTime") != "None", "the grace time")
    cluster("scancel", job)
    wait_until(lambda: "CANCELLED AT" in (run / "slurm" / f"{job}_0_log.out").read_text(), "the signal")
    orders.release("step-5")
    assert wait_for_state(run, "cancelled")["step"] == 6


def test_the_requeue_waits_for_a_controller_that_is_restarting(cluster, run, orders, undisturbed):
    orders.give("step-5", "await_signal")
    submit(run)
    rank = orders.arrival("step-5")
    with cluster.controller_down():
        os.kill(rank, signal.SIGUSR2)
        wait_until(lambda: "requeue" in (run / "events" / "attempt-0001.jsonl").read_text(), "the decision")
        time.sleep(12)  # longer than scontrol's own retries
    assert_came_back_once(run, "time_limit", undisturbed(1))


def test_a_job_that_may_not_requeue_stops_saved(cluster, run, orders):
    orders.give("step-5", "await_signal")
    job = submit(run, "slurm.sbatch={requeue: null, no-requeue: true}")
    orders.arrival("step-5")
    cluster("scancel", "--signal=USR2", job)
    status = wait_for_state(run, "stopped")
    assert status["attempts"][0]["saved_step"] == 6
    assert "could not be requeued" in status["detail"] and SlurmError(status["detail"]).is_refusal


def test_a_save_that_outlasts_kill_wait_does_not_lose_the_job(cluster, run, orders, undisturbed):
    orders.give("step-5", "hold")
    submit(run, "checkpoint.every_steps=4", partition="cancel")
    orders.arrival("step-5")
    wait_until((run / "checkpoints" / "step-000000004.pt").exists, "a checkpoint")
    cluster.preempt()
    wait_for_state(run, "completed")
    assert [(start, reason) for start, _, reason in attempts(run)] == [(0, "preempted"), (4, "completed")]
    assert_same_bits(run, undisturbed(1))


def test_crashes_kills_and_hangs_restart_inside_the_allocation(cluster, run, orders, undisturbed):
    orders.give("step-3", "raise", rank=1)
    orders.give("step-6", "die", rank=1)
    orders.give("step-9", "hold", rank=0)
    job = submit(run, "checkpoint.every_steps=2", "recovery.hang_timeout=10s", nodes=2)
    os.kill(orders.arrival("step-9"), signal.SIGSTOP)
    status = wait_for_state(run, "completed")
    assert [each["reason"] for each in status["attempts"]] == ["crashed", "killed", "hung", "completed"]
    failures = [each["failure"] for each in status["attempts"][:3]]
    assert [(failure["rank"], failure["node"]) for failure in failures] == [(1, "n2"), (1, "n2"), (0, "n1")]
    assert "the toy broke at step-3" in failures[0]["traceback"] and "SIGKILL" in failures[1]["message"]
    assert "most recent call first" in (run / "logs" / "rank-1.log").read_text()
    assert cluster.job(job, "Restarts") == "0"
    assert_same_bits(run, undisturbed(2))
    assert not processes_of(run)


def test_the_job_leaves_a_node_that_keeps_failing(cluster, run, orders, undisturbed):
    orders.give("step-5", "raise", node="n1", once=False, text="CUDA error: uncorrectable ECC error encountered")
    job = submit(run)
    status = wait_for_state(run, "completed")
    assert [each["nodes"] for each in status["attempts"]] == ["n1", "n1", "n2"]
    assert cluster.job(job, "ExcNodeList") == "n1"
    assert_same_bits(run, undisturbed(1))


@pytest.mark.parametrize("node", ["n1", "n2"], ids=["with the supervisor", "another"])
def test_a_node_dies(cluster, run, orders, undisturbed, node):
    orders.give("step-5", "hold", node=node)
    submit(run, "checkpoint.every_steps=4", nodes=2)
    orders.arrival("step-5")
    wait_until((run / "checkpoints" / "step-000000004.pt").exists, "a checkpoint")
    cluster.kill_node(node)
    status = wait_for_state(run, "completed")
    assert {each["reason"] for each in status["attempts"][:-1]} == {"node_failure"}
    assert status["attempts"][-1]["start_step"] == 4
    assert node not in cluster("scontrol", "show", "hostnames", status["attempts"][-1]["nodes"])
    assert_same_bits(run, undisturbed(2))


@pytest.mark.parametrize("event", ["preempted", "time_limit"])
def test_a_trainer_under_plain_submitit_comes_back(cluster, run, orders, undisturbed, tmp_path, event):
    orders.give("step-5", "await_signal", rank=1)
    executor = submitit.SlurmExecutor(tmp_path / "submitit", python=sys.executable)
    executor.update_parameters(nodes=2, ntasks_per_node=1, time=60, partition="cancel")
    job = executor.submit(launcher.Trainer(launcher.create(TOY, run_dir=run)))
    orders.arrival("step-5")
    cluster.preempt() if event == "preempted" else cluster("scancel", "--signal=USR2", job.job_id)
    assert_came_back_once(run, event, undisturbed(2))
    wait_until(lambda: cluster.job(job.job_id, "JobState") == "COMPLETED", "the job to end")
    assert job.task(0).result()["val/points/loss"] > 0
