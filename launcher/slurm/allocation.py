"""The SLURM job that this process runs in: what SLURM is doing to it, and its way back into the queue."""

import os
import re
import time
from contextlib import suppress

from launcher.slurm.commands import ENDED, SlurmError, call, node_names, parse_fields
from launcher.supervisor.allocation import Notice, RequeueFailed

_CAUSES = {
    "PREEMPTION": "preempted",
    "TIME LIMIT": "time_limit",
    "JOB REQUEUE": "requeued",
    "NODE FAILURE": "node_failure",
}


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


class SlurmAllocation:
    def __init__(self) -> None:
        array, index = os.environ.get("SLURM_ARRAY_JOB_ID"), os.environ.get("SLURM_ARRAY_TASK_ID")
        # The plain id of an array's last element would name the whole array.
        self.job_id = f"{array}_{index}" if array and index else os.environ["SLURM_JOB_ID"]
        self.nodes = os.environ.get("SLURM_JOB_NODELIST")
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
            if node in node_names(fields["ReqNodeList"]):
                return False
            listing = call("sinfo", "--noheader", "--Node", f"--partition={fields['Partition']}", "--format=%N %t")
            usable = {
                name
                for name, state in map(str.split, listing.splitlines())
                if not state.startswith(("down", "drain", "fail"))
            }
            return len(usable - {node, *node_names(fields["ExcNodeList"])}) >= len(node_names(fields["NodeList"]))
        except (SlurmError, KeyError):
            return False

    def requeue(self, exclude: str | None = None) -> None:
        excluded = node_names(self._fields().get("ExcNodeList", "(null)")) if exclude else []
        try:
            call("scontrol", "requeue", self.job_id)
        except SlurmError as error:
            raise RequeueFailed(str(error), error.is_refusal) from None
        # Only a pending job takes this change. The requeue's TERM may end the command, so it gets a second try.
        for _ in range(3 if exclude else 0):
            with suppress(SlurmError):
                call("scontrol", "update", f"JobId={self.job_id}", f"ExcNodeList={','.join([*excluded, str(exclude)])}")
                return
