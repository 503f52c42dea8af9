"""Each way in which SLURM takes a job away, on real daemons. Most ranks are puppets; a few runs train the toy."""

import json
import os
import shlex
import signal
import sys
import time

import pytest
import submitit

import launcher
from launcher.slurm.commands import SlurmError
from tests.support.cluster import cluster_with, user_signal_option
from tests.support.runs import TOY, assert_same_bits, attempts, make_run, processes_of, wait_for_state
from tests.support.scripts import PUPPET, log_of, reasons, starts, submit_puppet
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slurm
main_scenario = pytest.mark.newer_slurm

PARTITIONS = ("main", "grace", "cancel", "cancel-grace")


def submit(run, *overrides, nodes=1, **flags):
    launcher.submit(TOY, overrides, run_dir=run, nodes=nodes, **flags)
    return launcher.status(run)["job_id"]


def assert_came_back_once(run, reason, reference=None):
    """It was interrupted in its sixth step, saved that step, and repeated none."""
    wait_for_state(run, "completed")
    assert attempts(run) == [(0, 6, reason), (6, 12, "completed")]
    if reference:
        assert_same_bits(run, reference)
    assert not processes_of(run)


def preempt_a_run_of_each_partition(cluster, folder, orders):
    runs = [folder / partition for partition in PARTITIONS]
    for run in runs:
        orders.give("step-5", "await_signal")
        submit_puppet(run, "slurm.mem=1G", partition=run.name)
        orders.arrival("step-5")
    cluster.preempt()
    for run in runs:
        assert_came_back_once(run, "preempted")


def shorten_this_allocation(cluster, job, minutes):
    """A short limit from the start would race with start-up on a busy machine. Returns after the requeue."""
    cluster("scontrol", "update", f"JobId={job}", f"TimeLimit={minutes}")
    wait_until(lambda: cluster.job(job, "Restarts") == "1", "the requeue", pause=0.5)
    cluster("scontrol", "update", f"JobId={job}", "TimeLimit=60")


@main_scenario
@pytest.mark.long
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


@main_scenario
def test_preemption_in_each_mode(cluster, tmp_path, orders):
    preempt_a_run_of_each_partition(cluster, tmp_path, orders)


@main_scenario
def test_preemption_with_the_user_signal(tmp_path, orders):
    with cluster_with(user_signal_option()) as cluster:
        preempt_a_run_of_each_partition(cluster, tmp_path, orders)
    assert "SIGUSR2" in (tmp_path / "grace" / "events" / "attempt-0001.rank-0.jsonl").read_text()


@main_scenario
def test_time_limit_warnings_requeue_without_a_cap_while_there_is_progress(cluster, run, orders):
    """The first warning is SLURM's own, and comes during start-up."""
    orders.give("start", "await_signal", rank=2)
    orders.give("step-5", "await_signal", rank=1)
    job = submit_puppet(run, "recovery.max_failures=1", "slurm.sbatch.signal=USR2@290", nodes=3)
    orders.arrival("start")
    shorten_this_allocation(cluster, job, minutes=5)
    orders.arrival("step-5")
    cluster("scancel", "--signal=USR2", job)
    wait_for_state(run, "completed")
    assert attempts(run) == [(0, 1, "time_limit"), (1, 6, "time_limit"), (6, 12, "completed")]


@pytest.mark.long
def test_the_time_limit_with_no_warning(cluster, run, orders):
    orders.give("step-5", "await_signal")
    job = submit_puppet(run, "slurm.sbatch.signal=null")
    orders.arrival("step-5")
    shorten_this_allocation(cluster, job, minutes=1)
    assert_came_back_once(run, "time_limit")


@main_scenario
@pytest.mark.parametrize("command", ["scancel", "launcher cancel"])
def test_a_cancelled_job_saves_and_stays_cancelled(cluster, run, orders, cli, command):
    orders.give("step-5", "await_signal")
    job = submit_puppet(run)
    orders.arrival("step-5")
    cluster("scancel", job) if command == "scancel" else cli("cancel", run)
    assert wait_for_state(run, "cancelled")["step"] == 6
    wait_until(lambda: cluster.job(job, "JobState") != "COMPLETING", "the job to end")
    assert cluster.job(job, "JobState") == "CANCELLED"


@main_scenario
def test_scancel_during_the_grace_time_is_not_taken_for_the_preemption(cluster, run, orders):
    orders.give("step-5", "hold")
    job = submit_puppet(run, partition="grace")
    orders.arrival("step-5")
    cluster.preempt()
    wait_until(lambda: cluster.job(job, "PreemptTime") != "None", "the grace time")
    cluster("scancel", job)
    wait_until(lambda: "CANCELLED AT" in (run / "slurm" / f"{job}_0_log.out").read_text(), "the signal")
    orders.release("step-5")
    assert wait_for_state(run, "cancelled")["step"] == 6


@pytest.mark.long
def test_the_requeue_waits_for_a_controller_that_is_restarting(cluster, run, orders):
    orders.give("step-5", "await_signal")
    submit_puppet(run)
    rank = orders.arrival("step-5")
    with cluster.controller_down():
        os.kill(rank, signal.SIGUSR2)
        wait_until(lambda: "requeue" in (run / "events" / "attempt-0001.jsonl").read_text(), "the decision")
        time.sleep(12)  # longer than scontrol's own retries
    assert_came_back_once(run, "time_limit")


def test_a_job_that_may_not_requeue_stops_saved(cluster, run, orders):
    orders.give("step-5", "await_signal")
    job = submit_puppet(run, "slurm.sbatch={requeue: null, no-requeue: true}")
    orders.arrival("step-5")
    cluster("scancel", "--signal=USR2", job)
    status = wait_for_state(run, "stopped")
    assert status["attempts"][0]["saved_step"] == 6
    assert "could not be requeued" in status["detail"] and SlurmError(status["detail"]).is_refusal


def test_a_save_that_outlasts_kill_wait_does_not_lose_the_job(cluster, run, orders):
    orders.give("step-5", "hold")
    submit_puppet(run, partition="cancel")
    orders.arrival("step-5")
    cluster.preempt()
    wait_for_state(run, "completed")
    assert (starts(run), reasons(run)) == ([0, 4], ["preempted", "completed"])
    cut_off = launcher.status(run)["attempts"][0]
    assert cut_off["lost_steps"] == 1 and "a step and a save must fit" in cut_off["notes"][0]


def test_a_cancel_during_a_long_step_says_what_it_cost(cluster, run, orders, cli):
    orders.give("step-7", "hold")
    submit_puppet(run)
    orders.arrival("step-7")
    launcher.cancel(run)
    assert wait_for_state(run, "cancelled")["step"] == 4
    assert "cancelled; lost 3 steps: SLURM ended it before it had saved" in cli("status", run).stdout


@main_scenario
def test_a_suspended_job_is_shown_so_and_saves_before_it_is_cancelled(cluster, run, orders, cli):
    orders.give("step-5", "await_signal")
    job = submit_puppet(run)
    orders.arrival("step-5")
    cluster("scontrol", "suspend", job)
    status = launcher.status(run)
    assert (status["state"], status["suspended"], status["eta_seconds"]) == ("running", True, None)
    assert f"scancel {job}" in cli("cancel", run).stdout
    assert "suspended (SLURM has paused its job; it is cancelled" in cli("status", run).stdout
    cluster("scontrol", "resume", job)
    wait_for_state(run, "cancelled")
    assert attempts(run) == [(0, 6, "cancelled")] and launcher.status(run)["step"] == 6


@main_scenario
def test_a_warning_to_the_batch_script_alone_reaches_the_ranks(cluster, run, orders):
    orders.give("step-5", "await_signal", rank=1)
    job = submit_puppet(run, "slurm.sbatch.signal=B:USR2@290", nodes=2)
    orders.arrival("step-5")
    cluster("scancel", "--batch", "--signal=USR2", job)
    assert_came_back_once(run, "time_limit")


def test_crashes_kills_and_hangs_restart_inside_the_allocation(cluster, run, orders):
    orders.give("step-3", "raise", rank=1)
    orders.give("step-6", "die", rank=1)
    orders.give("step-9", "hold", rank=0)
    job = submit_puppet(run, "recovery.hang_timeout=6s", nodes=2)
    os.kill(orders.arrival("step-9"), signal.SIGSTOP)
    status = wait_for_state(run, "completed")
    assert (starts(run), reasons(run)) == ([0, 0, 4, 8], ["crashed", "killed", "hung", "completed"])
    failures = [each["failure"] for each in status["attempts"][:3]]
    assert [(failure["rank"], failure["node"]) for failure in failures] == [(1, "n2"), (1, "n2"), (0, "n1")]
    assert "the puppet broke at step-3" in failures[0]["message"] and "SIGKILL" in failures[1]["message"]
    assert "stacks of the puppet" in log_of(run, 1)
    assert cluster.job(job, "Restarts") == "0" and not processes_of(run)


def test_the_job_leaves_a_node_that_keeps_failing(cluster, run, orders):
    orders.give("step-5", "raise", node="n1", once=False, text="CUDA error: uncorrectable ECC error encountered")
    job = submit_puppet(run)
    status = wait_for_state(run, "completed")
    assert [each["nodes"] for each in status["attempts"]] == ["n1", "n1", "n2"]
    assert cluster.job(job, "ExcNodeList") == "n1"


@pytest.fixture
def two_with_a100s(cluster):
    cluster("scontrol", "update", "NodeName=n[1-2]", "AvailableFeatures=a100", "ActiveFeatures=a100")
    yield
    cluster("scontrol", "update", "NodeName=n[1-2]", "ActiveFeatures=", "AvailableFeatures=")


@main_scenario
@pytest.mark.parametrize(
    ("nodes", "settings", "drained", "is_left"),
    [
        (1, ["slurm.constraint=a100", "slurm.sbatch.exclude=n1"], None, False),
        (1, ["slurm.constraint=a100"], "n1", False),
        (1, ["slurm.sbatch.nodelist=n2"], None, False),
        ("1-2", ["slurm.constraint=a100"], None, True),
    ],
)
def test_a_node_is_left_only_if_the_job_can_start_without_it(
    cluster, two_with_a100s, run, orders, nodes, settings, drained, is_left
):
    if drained:
        cluster("scontrol", "update", f"NodeName={drained}", "State=DRAIN", "Reason=test")
    orders.give("step-5", "raise", node="n2", once=False, text="CUDA error: uncorrectable ECC error encountered")
    submit_puppet(run, *settings, nodes=nodes)
    status = wait_for_state(run, "completed" if is_left else "failed")
    assert status["attempts"][-1]["nodes"] == "n1" if is_left else "might never start without it" in status["detail"]


def test_a_sweeps_run_adds_a_node_to_those_that_it_stays_away_from(cluster, orders, cli, tmp_path):
    orders.give("step-5", "raise", node="n2", once=False, text="CUDA error: uncorrectable ECC error encountered")
    settings = ("--sweep", "seed=0,1", "slurm.sbatch.exclude=n1", "slurm.max_parallel=1")
    cli("run", "--run-dir", "sweep", *settings, "--", sys.executable, PUPPET, "speak", "{seed}")
    status = wait_for_state(tmp_path / "sweep" / "0-seed_0", "completed")
    assert [each["nodes"] for each in status["attempts"]] == ["n2", "n2", "n3"]
    assert cluster.job(status["job_id"], "ExcNodeList") in ("n1,n2", "n[1-2]")


def test_the_node_with_the_supervisor_dies(cluster, run, orders):
    orders.give("step-5", "hold", node="n1")
    submit_puppet(run, nodes=2)
    orders.arrival("step-5")
    cluster.kill_node("n1")
    status = wait_for_state(run, "completed")
    assert (starts(run), reasons(run)) == ([0, 4], ["node_failure", "completed"])
    assert status["attempts"][-1]["nodes"] == "n[2-3]" and "SLURM lost n1" in status["attempts"][0]["notes"]


def test_another_node_dies(cluster, run, orders, undisturbed):
    orders.give("step-5", "hold", node="n2")
    submit(run, "checkpoint.every_steps=4", nodes=2)
    orders.arrival("step-5")
    wait_until((run / "checkpoints" / "step-000000004.pt").exists, "a checkpoint")
    cluster.kill_node("n2")
    status = wait_for_state(run, "completed")
    assert set(reasons(run)[:-1]) == {"node_failure"}
    assert (status["attempts"][-1]["start_step"], status["attempts"][-1]["nodes"]) == (5, "n[1,3]")
    assert_same_bits(run, undisturbed(2))


def test_a_trainer_under_plain_submitit_comes_back(cluster, run, orders, undisturbed, tmp_path):
    orders.give("step-5", "await_signal", rank=1)
    executor = submitit.SlurmExecutor(tmp_path / "submitit", python=sys.executable)
    executor.update_parameters(nodes=2, ntasks_per_node=1, time=60, partition="cancel")
    job = executor.submit(launcher.Trainer(make_run(run)))
    orders.arrival("step-5")
    cluster.preempt()
    assert_came_back_once(run, "preempted", undisturbed(2))
    wait_until(lambda: cluster.job(job.job_id, "JobState") == "COMPLETED", "the job to end")
    assert job.task(0).result()["val/points/loss"] > 0


def test_a_jobs_rank_that_nccl_aborts_for_a_lost_peer_is_not_blamed(cluster, run):
    words = "Process group watchdog thread terminated with exception: NCCL error: remote process exited"
    python = shlex.join([sys.executable, "-c", f"import os; print({words!r}, flush=True); os.abort()"])
    submit_puppet(run, f"slurm.python={json.dumps(python)}", "recovery.max_failures=1")
    [attempt] = wait_for_state(run, "failed")["attempts"]
    assert attempt["reason"] == "node_failure" and "remote process exited" in attempt["failure"]["message"]


@pytest.mark.long
def test_the_job_leaves_a_node_on_which_it_keeps_hanging(cluster, run, orders, undisturbed):
    orders.give("step-5", "hold", node="n2", once=False)
    submit(run, "recovery.hang_timeout=8s", nodes=2)
    status = wait_for_state(run, "completed")
    assert [each["nodes"] for each in status["attempts"]] == [*["n[1-2]"] * 3, "n[1,3]"]
    assert {(each["failure"]["rank"], each["failure"]["node"]) for each in status["attempts"][:3]} == {(1, "n2")}
    assert_same_bits(run, undisturbed(2))
