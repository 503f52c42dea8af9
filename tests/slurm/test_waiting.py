"""`--after` and SLURM's mail, on real daemons."""

import sys

import pytest

import launcher
from tests.support.cluster import cluster_with
from tests.support.runs import wait_for_state
from tests.support.scripts import PUPPET, reasons
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slurm


@pytest.mark.long
@pytest.mark.newer_slurm
def test_it_waits_through_a_requeue_and_a_new_job_and_one_mail_comes_for_each_end(tmp_path, orders, cli):
    first, second, third, mails = (tmp_path / name for name in ("first", "second", "third", "mails"))
    (mailer := tmp_path / "mailer").write_text(f'#!/bin/sh\necho "$@" >> {mails}\n')
    mailer.chmod(0o755)
    with cluster_with(f"MailProg={mailer}") as cluster:
        orders.give("step-2", "await_signal")
        orders.give("step-6", "await_signal")
        cli("run", "--run-dir", first, "notify.mail=me@example.org", "--", sys.executable, PUPPET, "speak")
        failing = ("bash", "-c", f"cp {first}/puppet.ckpt seen; exit 3")
        cli("run", "--run-dir", second, "--after", first, "notify.mail=you@example.org", "--", *failing)
        cli("run", "--run-dir", third, "--after", second, "--", "true")
        waiting_job = launcher.status(second)["job_id"]
        orders.arrival("step-2")
        cluster("scontrol", "requeue", launcher.status(first)["job_id"])
        orders.arrival("step-6")
        assert cluster.job(waiting_job, "Restarts") == "0"
        assert launcher.status(second)["detail"] == "waiting for first to complete"

        orders.give("step-9", "hold")
        launcher.cancel(first)
        wait_for_state(first, "cancelled")
        launcher.resume(first)
        new_job = launcher.status(first)["job_id"]
        wait_until(
            lambda: f"afterany:{new_job}(" in cluster.job(waiting_job, "Dependency"), "a new dependency", pause=0.5
        )
        orders.arrival("step-9")
        assert not reasons(second) and not mails.exists()
        orders.release("step-9")

        status = wait_for_state(third, "failed")
        assert f"--after: {second} has failed" in status["attempts"][0]["failure"]["message"]
        assert (tmp_path / "seen").read_text() == "12" and reasons(first) == ["requeued", "cancelled", "completed"]
        wait_until(lambda: not cluster("squeue", "--noheader") and mails.read_text().count("\n") >= 2, "the mails")
    ended, failed = mails.read_text().splitlines()
    assert "Name=first Ended" in ended and ended.endswith(" me@example.org")
    assert "Name=second Failed" in failed and failed.endswith(" you@example.org")
