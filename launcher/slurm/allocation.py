"""The SLURM job that this process runs in: what SLURM is doing to it, and its way back into the queue."""

import logging
import os
import re
import time
from contextlib import suppress

from launcher.slurm.commands import ENDED, UNSET, SlurmError, call, parse_fields
from launcher.supervisor.allocation import Notice, RequeueFailed

_CAUSES = {
    "PREEMPTION": "preempted",
    "TIME LIMIT": "time_limit",
    "JOB REQUEUE": "requeued",
    "NODE FAILURE": "node_failure",
}
# What `scontrol update` may have changed since the script was written, with sbatch's name for it.
_CHANGEABLE = {"Partition": "partition", "Features": "constraint", "ReqNodeList": "nodelist"}

log = logging.getLogger(__name__)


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


def own_job_id() -> str:
    """The plain id of an array's last element would name the whole array."""
    array, index = os.environ.get("SLURM_ARRAY_JOB_ID"), os.environ.get("SLURM_ARRAY_TASK_ID")
    return f"{array}_{index}" if array and index else os.environ["SLURM_JOB_ID"]


class SlurmAllocation:
    def __init__(self) -> None:
        self.job_id = own_job_id()
        self.nodes = os.environ.get("SLURM_JOB_NODELIST")
        self.node_count = int(os.environ.get("SLURM_JOB_NUM_NODES", 1))
        self.wanted_time: str | None = None  # to ask for again, if backfill may have granted less
        self._last_fields: dict[str, str] = {}
        fields = self._fields()
        self.script = fields.get("Command")
        self._restarts = int(os.environ.get("SLURM_RESTART_COUNT", 0))
        self._restarts = min(self._restarts, int(fields.get("Restarts", self._restarts)))  # it may be an outer job's
        self._log = fields.get("StdErr") or fields.get("StdOut", "")  # newer versions leave the first empty
        self._log_start = os.path.getsize(self._log) if os.path.isfile(self._log) else 0

    def _fields(self) -> dict[str, str]:
        """Empty if the controller does not answer."""
        for pause in (0, 0.5, 1):
            time.sleep(pause)
            with suppress(SlurmError):
                self._last_fields = parse_fields(call("scontrol", "show", "job", self.job_id))
                return self._last_fields
        return {}

    def notice(self) -> Notice:
        fields, text = self._fields(), ""
        with suppress(OSError), open(self._log, "rb") as file:
            file.seek(max(self._log_start, file.seek(0, os.SEEK_END) - 2**20))
            text = file.read().decode(errors="replace")
        return read_notice(fields, self._restarts, text)

    def lost_among(self, nodes: str) -> str | None:
        with suppress(SlurmError):
            found = call("sinfo", "--noheader", "--all", f"--nodes={nodes}", "--states=down,no_respond", "--format=%N")
            return found.strip() or None
        return None

    def can_spare(self, node: str) -> bool:
        """SLURM is asked about the job's own script, since only it can weigh all that a job may ask for."""
        fields = self._fields()
        options = [
            f"--{option}={fields[name]}" for name, option in _CHANGEABLE.items() if fields.get(name, UNSET) != UNSET
        ]
        options += [f"--exclude={_excluding(fields, node)}", "--dependency="]  # the jobs that it waited for are gone
        options += ["--array=0"] if "ArrayJobId" in fields else []
        try:
            script = call("scontrol", "write", "batch_script", fields.get("JobId", self.job_id), "-")
            call("sbatch", "--test-only", *options, stdin=script)
        except SlurmError as error:
            log.warning("The job keeps %s, as it might never start without it. %s", node, error)
            return False
        return True

    def requeue(self) -> None:
        try:
            call("scontrol", "requeue", self.job_id)
        except SlurmError as error:
            raise RequeueFailed(str(error), error.is_refusal) from None

    def prepare_return(self, exclude: str | None) -> None:
        if exclude:
            self._update(f"ExcNodeList={_excluding(self._last_fields, exclude)}")
        if self.wanted_time:  # SLURM would keep the shorter limit for good
            self._update(f"TimeLimit={self.wanted_time}")

    def put_off(self, dependency: str | None, seconds: int | None) -> None:
        """For a job that is back in the queue: until other jobs have ended, or else for a time."""
        if dependency:
            self._update(f"Dependency={dependency}")
        elif seconds:
            self._update(f"StartTime=now+{seconds}")
        self.prepare_return(None)

    def mail_at_end(self, address: str) -> None:
        """Only now, since SLURM takes a time limit or a preemption for an end too."""
        try:
            call("scontrol", "update", f"JobId={self.job_id}", f"MailUser={address}", "MailType=END,FAIL,ARRAY_TASKS")
        except SlurmError as error:
            log.warning("notify.mail: %s", error)

    def _update(self, setting: str) -> None:
        """Only a pending job takes these changes. The requeue's TERM may end the command, so it gets more tries."""
        for _ in range(3):
            with suppress(SlurmError):
                call("scontrol", "update", f"JobId={self.job_id}", setting)
                return


def _excluding(fields: dict[str, str], node: str) -> str:
    earlier = fields.get("ExcNodeList", UNSET)
    return node if earlier == UNSET else f"{earlier},{node}"
