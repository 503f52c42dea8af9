"""Questions and orders to SLURM, through its own commands."""

from __future__ import annotations

import os
import re
import subprocess
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from launcher.errors import UserError

TIMEOUT_SECONDS = 60

# States in which the controller still remembers a job that will not run again.
ENDED = {
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
}
WAITING = {"PENDING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD", "SPECIAL_EXIT", "CONFIGURING"}

_CAUSES = {
    "PREEMPTION": "preempted",
    "TIME LIMIT": "time_limit",
    "JOB REQUEUE": "requeued",
    "NODE FAILURE": "node_failure",
}


class SlurmError(UserError):
    """A SLURM command is missing or failed. The message has SLURM's own words."""

    @property
    def is_refusal(self) -> bool:
        """Whether another try is pointless. Refusals are listed, since an absent controller has too many wordings."""
        return bool(re.search(r"not found|presently disabled|Only batch|denied|Invalid (job|user) id", str(self)))


class NoSlurm(SlurmError):
    pass


class QueueEntry(NamedTuple):
    state: str
    reason: str


class Notice(NamedTuple):
    """What SLURM is doing to a job: `cause` is None while it just lets it run."""

    cause: str | None = None
    requeued: bool = False


def call(*words: str) -> str:
    # These variables would filter or reshape the output.
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SINFO_", "SCANCEL_"))
    }
    environment.pop("SLURM_TIME_FORMAT", None)
    try:
        # In a session of its own, so that a signal to our process group does not end it.
        done = subprocess.run(
            words,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=TIMEOUT_SECONDS,
            env=environment,
            start_new_session=True,
        )
    except FileNotFoundError:
        raise NoSlurm(f"{words[0]} was not found: SLURM is not on this machine.") from None
    except subprocess.TimeoutExpired:
        raise SlurmError(f"{words[0]} gave no answer in {TIMEOUT_SECONDS} s. Try again later.") from None
    if done.returncode:
        raise SlurmError(f"{words[0]} failed: {(done.stderr or done.stdout).strip()}")
    return done.stdout


def queue(job_ids: Iterable[str]) -> dict[str, QueueEntry]:
    """The jobs that the controller remembers, from one call. An array's elements are named `12_3`."""
    bases = sorted({job_id.partition("_")[0] for job_id in job_ids})
    if not bases:
        return {}
    try:
        text = call(
            "squeue", "--noheader", "--all", "--array", "--states=all", "--format=%i|%T|%r", f"--jobs={','.join(bases)}"
        )
    except SlurmError as error:
        if "Invalid job id" in str(error):
            return {}
        raise
    rows = (line.strip().split("|", 2) for line in text.splitlines() if line.count("|") >= 2)
    return {job_id: QueueEntry(state, reason) for job_id, state, reason in rows}


def parse_fields(text: str) -> dict[str, str]:
    """`scontrol show job` or `show node`. A name or a comment may hold `Key=value`, so it must not win."""
    fields: dict[str, str] = {}
    for line in text.splitlines():
        line = line.strip().partition(" JobName=")[0]
        whole_line = line.startswith(
            ("Command=", "WorkDir=", "Comment=", "SubmitLine=", "StdOut=", "StdErr=", "StdIn=")
        )
        for word in [line] if whole_line else line.split():
            name, _, value = word.partition("=")
            fields.setdefault(name, value)
    return fields


def node_address(name: str) -> str:
    return parse_fields(call("scontrol", "show", "node", name))["NodeAddr"]


def read_notice(fields: dict[str, str], restarts: int, log_text: str) -> Notice:
    """`scancel`, preemption and the time limit send the same signals; only these traces tell them apart.

    `restarts` is the job's count when this allocation began, and `log_text` its error output since.
    """
    requeued = int(fields.get("Restarts", 0)) > restarts
    preempted = fields.get("PreemptTime", "None") != "None"
    job = fields.get("JobId", r"\d+")
    said = re.search(
        rf"\*\*\* (?:JOB {job}|STEP {job}\.\d+) ON \S+ CANCELLED AT \S+ DUE TO ({'|'.join(_CAUSES)})", log_text
    )
    cause = _CAUSES[said[1]] if said else None
    if not fields:
        return Notice(cause, cause in ("requeued", "node_failure"))
    if requeued:
        return Notice(cause or ("preempted" if preempted else "requeued"), True)
    if fields["JobState"] not in {"COMPLETING", "STAGE_OUT", *ENDED}:
        return Notice("preempted" if preempted else None)
    if cause:
        return Notice(cause)
    if re.search(rf"\*\*\* JOB {job} ON \S+ CANCELLED AT ", log_text):
        return Notice("cancelled")
    if fields.get("Reason") == "TimeLimit" or fields["JobState"] == "TIMEOUT":
        return Notice("time_limit")
    return Notice("preempted" if preempted else "cancelled")


class Allocation:
    """The SLURM job that this process runs in."""

    def __init__(self) -> None:
        array, index = os.environ.get("SLURM_ARRAY_JOB_ID"), os.environ.get("SLURM_ARRAY_TASK_ID")
        # The plain id of an array's last element would name the whole array.
        self.job_id = f"{array}_{index}" if array and index else os.environ["SLURM_JOB_ID"]
        self.nodes = os.environ.get("SLURM_JOB_NODELIST")
        fields = self._fields()
        self._restarts = int(os.environ.get("SLURM_RESTART_COUNT", 0))
        self._restarts = min(self._restarts, int(fields.get("Restarts", self._restarts)))  # it may be an outer job's
        self._log = fields.get("StdErr") or fields.get("StdOut", "")  # newer versions leave the first empty
        self._log_start = os.path.getsize(self._log) if os.path.isfile(self._log) else 0

    def _fields(self) -> dict[str, str]:
        """Empty if the controller does not answer."""
        for pause in (0, 0.5, 1):
            time.sleep(pause)
            with suppress(SlurmError):
                return parse_fields(call("scontrol", "show", "job", self.job_id))
        return {}

    def notice(self) -> Notice:
        fields, text = self._fields(), ""
        with suppress(OSError), open(self._log, "rb") as log:
            log.seek(max(self._log_start, log.seek(0, os.SEEK_END) - 2**20))
            text = log.read().decode(errors="replace")
        return read_notice(fields, self._restarts, text)

    def can_spare(self, node: str) -> bool:
        """Whether enough other nodes are up, so that the job would not wait for ever without this one."""
        fields = self._fields()
        try:
            if node in self._names(fields["ReqNodeList"]):
                return False
            listing = call("sinfo", "--noheader", "--Node", f"--partition={fields['Partition']}", "--format=%N %t")
            usable = {
                name
                for name, state in map(str.split, listing.splitlines())
                if not state.startswith(("down", "drain", "fail"))
            }
            return len(usable - {node, *self._names(fields["ExcNodeList"])}) >= len(self._names(fields["NodeList"]))
        except (SlurmError, KeyError):
            return False

    def requeue(self, exclude: str | None = None) -> None:
        excluded = self._names(self._fields().get("ExcNodeList", "(null)")) if exclude else []
        call("scontrol", "requeue", self.job_id)
        # Only a pending job takes this change. The requeue's TERM may end the command, so it gets a second try.
        for _ in range(3 if exclude else 0):
            with suppress(SlurmError):
                call("scontrol", "update", f"JobId={self.job_id}", f"ExcNodeList={','.join([*excluded, str(exclude)])}")
                return

    @staticmethod
    def _names(node_list: str) -> list[str]:
        return [] if node_list == "(null)" else call("scontrol", "show", "hostnames", node_list).split()
