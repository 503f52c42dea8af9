"""SLURM's output, as recorded from 22.05, and with the lines that later versions add."""

import pytest

from launcher.slurm.allocation import SlurmAllocation, read_notice
from launcher.slurm.commands import SlurmError, parse_fields
from launcher.slurm.site import describe_site, explain_site
from launcher.supervisor.allocation import Notice

JOB = """JobId=7 JobName=tricky JobState=RUNNING Restarts=9
   UserId=ada(1000) GroupId=ada(1000) MCS_label=N/A
   JobState={state} Reason={reason} Dependency=(null)
   Requeue=1 Restarts={restarts} BatchFlag=1 Reboot=0 ExitCode=0:0
   {preempt}
   ReqTRES=cpu=2,mem=250G,node=2,billing=2,gres/gpu=16
   StdErr=/home/my runs/a=b/7_0_log.out
   SubmitLine=sbatch --comment Extra=1
"""
GRACE = "PreemptEligibleTime=2026-01-01T10:00:00 PreemptTime=2026-01-01T10:05:00"


def said(cause, job="JOB 7", prefix="slurmstepd-n1: "):
    return f"{prefix}error: *** {job} ON n1 CANCELLED AT 2026-01-01T10:05:00{cause and ' DUE '}{cause} ***\n"


@pytest.mark.parametrize(
    ("job", "log", "expected"),
    [
        ({"state": "RUNNING"}, "", Notice()),
        ({"state": "SIGNALING"}, "", Notice()),
        ({"state": "RUNNING"}, said("", "STEP 7.0"), Notice()),
        ({"state": "RUNNING", "preempt": GRACE}, "", Notice("preempted")),
        ({}, said(""), Notice("cancelled")),
        ({}, said("to SIGNAL Terminated", prefix="[2026-01-01T10:05:00.1] "), Notice("cancelled")),
        ({}, "", Notice("cancelled")),
        ({}, said("TO PREEMPTION", "JOB 71"), Notice("cancelled")),
        ({"preempt": GRACE}, said(""), Notice("cancelled")),
        ({"preempt": GRACE}, said("TO PREEMPTION"), Notice("preempted")),
        ({"preempt": GRACE}, "", Notice("preempted")),
        ({"restarts": 1}, said("TO PREEMPTION"), Notice("preempted", True)),
        ({"restarts": 1}, said("TO JOB REQUEUE"), Notice("requeued", True)),
        ({"restarts": 1}, said("TO NODE FAILURE, SEE SLURMCTLD LOG FOR DETAILS"), Notice("node_failure", True)),
        ({"reason": "TimeLimit"}, "", Notice("time_limit")),
        ({}, said("TO TIME LIMIT", "STEP 7.0"), Notice("time_limit")),
    ],
)
def test_what_slurm_is_doing_to_a_job(job, log, expected):
    values = {
        "state": "COMPLETING",
        "reason": "None",
        "restarts": 0,
        "preempt": "PreemptEligibleTime=None PreemptTime=None",
    }
    fields = parse_fields(JOB.format(**values | job))
    assert fields["StdErr"] == "/home/my runs/a=b/7_0_log.out"
    assert read_notice(fields, 0, log) == expected


def test_with_the_controller_down_only_the_log_counts():
    assert read_notice({}, 0, said("TO TIME LIMIT")) == Notice("time_limit")
    assert read_notice({}, 0, "") == Notice()


@pytest.mark.parametrize(
    ("words", "is_refusal"),
    [
        ("Unexpected message received for job 3", False),
        ("Unable to contact slurm controller (connect failure)", False),
        ("Socket timed out on send/recv operation", False),
        ("Only batch jobs are accepted or processed for job 3", True),
        ("Access/permission denied for job 3", True),
    ],
)
def test_only_a_known_refusal_ends_the_tries_to_requeue(words, is_refusal):
    assert SlurmError(f"scontrol failed: {words}").is_refusal == is_refusal


def test_the_log_is_found_where_newer_versions_leave_stderr_empty(tmp_path, monkeypatch):
    (log := tmp_path / "7.out").write_text(said("TO PREEMPTION"))  # of an earlier allocation
    recorded = f"JobId=7 JobName=a\n JobState=COMPLETING Restarts=0\n {GRACE}\n StdErr=\n StdOut={log}\n"
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setattr("launcher.slurm.allocation.call", lambda *words: recorded)
    allocation = SlurmAllocation()
    log.write_text(log.read_text() + said("to SIGNAL Terminated"))
    assert allocation.notice() == Notice("cancelled")


def test_a_site_with_the_defaults():
    config = "ClusterName = a\nSLURM_VERSION = 25.11.0\nKillWait = 30 sec\n"
    config += "AuthInfo = (null)\nPreemptType = (null)\nPreemptMode = OFF"
    found = dict(explain_site(config, "PartitionName=gpu GraceTime=0 MaxTime=2-00:00:00 PreemptMode=OFF"))
    assert "120 s" in found["requeue"] and found["partition gpu"] == "not preempted; time limit 2-00:00:00"


def test_a_site_that_hides_its_partitions_can_still_run_jobs(monkeypatch):
    def call(*words):
        if "partition" in words:
            raise SlurmError("scontrol failed: slurm_load_partitions error: Access/permission denied")
        return "ClusterName = a\nSLURM_VERSION = 22.05.8\nKillWait = 30 sec\nPrivateData = jobs,partitions\n"

    monkeypatch.setattr("launcher.slurm.commands.call", call)
    found = dict(describe_site(None))
    assert found["SLURM"] == "22.05.8, cluster a" and "no obstacle" in found["partitions"]
