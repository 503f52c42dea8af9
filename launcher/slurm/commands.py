"""Questions and orders to SLURM, through its own commands."""

from __future__ import annotations

import os
import re
import subprocess
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from launcher.errors import UserError

TIMEOUT_SECONDS = 60
UNSET = "(null)"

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
    marks: str = ""  # its comment and the path of its script


def call(*words: str, stdin: str = "") -> str:
    # These variables would filter or reshape the output.
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SINFO_", "SCANCEL_"))
    }
    environment.pop("SLURM_TIME_FORMAT", None)
    try:
        # In a session of its own, so that a signal to our process group does not end it.
        done = subprocess.run(
            words,
            input=stdin,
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


def cancel_quietly(job_id: str) -> None:
    with suppress(SlurmError):
        call("scancel", job_id)


def list_queue(job_ids: Iterable[str], are_mine: bool = False) -> dict[str, QueueEntry]:
    """The jobs that the controller remembers, from one call. An array's elements are named `12_3`.

    For several ids squeue fetches the site's whole queue and filters it, unless it is told whose they are.
    """
    bases = sorted({job_id.partition("_")[0] for job_id in job_ids})
    if not bases:
        return {}
    try:
        text = call(
            "squeue",
            "--noheader",
            "--all",
            "--array",
            "--states=all",
            "--format=%i|%T|%r|%k|%o",
            f"--jobs={','.join(bases)}",
            *(["--me"] if are_mine else []),
        )
    except SlurmError as error:
        if "Invalid job id" in str(error):
            return {}
        raise
    rows = (line.strip().split("|", 3) for line in text.splitlines() if line.count("|") >= 3)
    return {job_id: QueueEntry(*fields) for job_id, *fields in rows}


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


def node_names(node_list: str) -> list[str]:
    """Expands `n[1-3]`."""
    return [] if node_list == UNSET else call("scontrol", "show", "hostnames", node_list).split()
