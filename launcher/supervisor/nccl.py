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

OUTPUT_BYTES = 200_000  # torch's last words are followed by long C++ stacks

_LAST_WORDS = re.compile(
    r"watchdog thread terminated with exception: (?P<error>.*(?:\nnccl\w+: .*)?)"
    r"|(?P<stuck>ProcessGroupNCCL's watchdog got stuck for \d+ seconds)"
    r"|(?P<told>Received a dump signal due to a collective timeout from +rank \d+)"
)
_PIPE = "launcher-nccl"


def explain_abort(code: int, output: str) -> Failure | None:
    """From a rank's exit code and the end of its output. None if NCCL had no part in it."""
    found = list(_LAST_WORDS.finditer(output))
    if code not in (-signal.SIGABRT, 128 + signal.SIGABRT) or not found:  # the second is a wrapper's
        return None
    words = next((each for each in found if not each["told"]), found[0])
    said = " ".join((words["error"] or words["stuck"] or words["told"]).split())[:1000]
    message = f"NCCL's watchdog aborted the process: {said}"
    # A rank that waits in vain is the healthy one.
    if words["told"] or "collective operation timeout" in said or LOST_PEER.search(said):
        return Failure("peer", message)
    if words["stuck"]:
        return Failure("hung", message, hardware=True)
    return Failure("crashed", message, hardware=bool(HARDWARE.search(said)))


def prepare_flight_recorder(run: Run) -> None:
    """For a rank, before it makes its process group.

    torch writes down the latest collectives when one times out. Ours never do, since a rank may rightly wait long for
    another, and an abort would lose its state. So the keeper asks for that record through a pipe.
    """
    stem = os.path.join(tempfile.gettempdir(), f"{_PIPE}-{os.getuid()}-{os.getpid()}-")
    os.environ.setdefault("TORCH_NCCL_DEBUG_INFO_PIPE_FILE", stem)
    os.environ.setdefault("TORCH_NCCL_DEBUG_INFO_TEMP_FILE", str(run.logs / "nccl-rank-"))


def dump_flight_recorder(pid: int) -> None:
    """The pipe is found among the process's open files, as a container may have a /tmp of its own."""
    with suppress(OSError):
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(OSError):
                if link.readlink().name.startswith(_PIPE) and stat.S_ISFIFO(link.stat().st_mode):
                    descriptor = os.open(link, os.O_WRONLY | os.O_NONBLOCK)
                    try:
                        os.write(descriptor, b"1")
                    finally:
                        os.close(descriptor)
