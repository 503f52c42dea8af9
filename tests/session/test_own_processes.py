"""A job's own processes and signal handlers behave as under plain Python, and a signal still saves."""

import signal
from pathlib import Path

import pytest

import launcher
from tests.support.runs import LINE, attempts, processes_of, start_cli, wait_for_state
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

JOBS = Path(__file__).with_name("own_processes.py")


def test_pools_and_subprocesses_can_be_ended_from_the_rank_and_its_loader_workers(run):
    launcher.submit(LINE, {"job": f"{JOBS}:Parent", "train.workers": 1, "train.steps": 2}, local=True, run_dir=run)
    assert attempts(run) == [(0, 2, "completed")]
    assert not processes_of(run)


@pytest.mark.parametrize(("in_step", "found"), [("null", "['step-000000001.pt']"), (0, "[]")])
def test_a_signal_saves_and_reaches_the_jobs_own_handler_once(run, orders, in_step, found):
    """A handler that was set in this very step runs at once. Any other waits for the save."""
    orders.give("step-0", "hold")
    callbacks = f"callbacks=[{{name: '{JOBS}:OwnHandler', in_step: {in_step}}}]"
    command = start_cli("submit", LINE, callbacks, "--local", "--run-dir", run)
    orders.arrival("step-0")
    command.send_signal(signal.SIGTERM)
    wait_until(
        lambda: "SIGTERM" in (run / "events" / "attempt-0001.rank-0.jsonl").read_text(), "the keeper to pass it on"
    )
    orders.release("step-0")
    output = command.communicate()[0]
    assert command.returncode == 75, output
    assert attempts(run) == [(0, 1, "signal")] and launcher.status(run)["step"] == 1
    assert (run / "handled").read_text().splitlines() == [found]


@pytest.mark.slurm
def test_a_pool_and_a_manager_outlive_the_term_that_slurm_sends_to_every_process(cluster, run, orders):
    orders.give("step-2", "await_signal")
    launcher.submit(LINE, {"job": f"{JOBS}:Served"}, run_dir=run)
    orders.arrival("step-2")
    cluster("scancel", launcher.status(run)["job_id"])
    wait_until(lambda: not processes_of(run), "the job to end")
    assert wait_for_state(run, "cancelled")["step"] == 3
