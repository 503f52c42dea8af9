"""What torch does about NCCL's faults, and how to learn from it.

A thread of torch's aborts the process for an error in a collective, so no Python exception reports it.
"""

import os
import re
import signal
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

from launcher.runs.directory import Run
from launcher.runs.protocol import Failure
from launcher.supervisor.faults import HARDWARE, LOST_PEER

OUTPUT_BYTES = 200_000  # torch's last message is followed by long C++ stacks

_ABORT_MESSAGE = re.compile(
    r"watchdog thread terminated with exception: (?P<error>.*(?:\nnccl\w+: .*)?)"
    r"|(?P<stuck>ProcessGroupNCCL's watchdog got stuck for \d+ seconds)"
    r"|(?P<told>Received a dump signal due to a collective timeout from +rank \d+)"
)
_PIPE = "launcher-nccl"


def explain_abort(code: int, output: str) -> Failure | None:
    """The failure that NCCL's watchdog has reported at the end of a rank's output, or None if it has not."""
    found = list(_ABORT_MESSAGE.finditer(output))
    if code not in (-signal.SIGABRT, 128 + signal.SIGABRT) or not found:  # a wrapper exits with the second
        return None
    words = next((each for each in found if not each["told"]), found[0])
    said = " ".join((words["error"] or words["stuck"] or words["told"]).split())[:1000]
    message = f"NCCL's watchdog aborted the process: {said}"
    # A rank that has timed out or lost a connection is healthy: the fault is another rank's.
    if words["told"] or "collective operation timeout" in said or LOST_PEER.search(said):
        return Failure("peer", message)
    if words["stuck"]:
        return Failure("hung", message, hardware=True)
    return Failure("crashed", message, hardware=bool(HARDWARE.search(said)))


def prepare_flight_recorder(run: Run) -> None:
    """Lets the keeper ask torch for its record of the latest collectives. Call it before making the process group.

    torch writes that record when a collective times out. Ours never do, since a rank may rightly wait long for another,
    and an abort would lose its state. So the keeper asks for it through a pipe.
    """
    stem = os.path.join(tempfile.gettempdir(), f"{_PIPE}-{os.getuid()}-{os.getpid()}-")
    os.environ.setdefault("TORCH_NCCL_DEBUG_INFO_PIPE_FILE", stem)
    os.environ.setdefault("TORCH_NCCL_DEBUG_INFO_TEMP_FILE", str(run.logs / "nccl-rank-"))


def dump_flight_recorder(pid: int) -> None:
    """Asks a rank for that record. The pipe is found among its open files, as a container may have its own /tmp."""
    with suppress(OSError):
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(OSError):
                if link.readlink().name.startswith(_PIPE) and stat.S_ISFIFO(link.stat().st_mode):
                    descriptor = os.open(link, os.O_WRONLY | os.O_NONBLOCK)
                    try:
                        os.write(descriptor, b"1")
                    finally:
                        os.close(descriptor)
