"""Processes on this machine."""

import ctypes
import os
import signal
import socket
import subprocess
import time
from contextlib import suppress
from typing import NamedTuple

import psutil

from launcher.runs.protocol import DUMP_STACKS

DUMP_SECONDS = 1.0  # for a rank and all its workers; the supervisor waits longer before it kills them

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


class Identity(NamedTuple):
    """Tells a process from all others. Ids are reused, so it has the start time too."""

    host: str
    pid: int
    process_start: float


def identity() -> Identity:
    return Identity(socket.gethostname(), os.getpid(), _start_of(psutil.Process()))


def is_alive(pid: int, start: float | None) -> bool:
    try:
        process = psutil.Process(pid)
        return process.status() != psutil.STATUS_ZOMBIE and abs(_start_of(process) - (start or 0)) < 1
    except psutil.Error:
        return False


def _start_of(process: psutil.Process) -> float:
    return process.create_time() - psutil.boot_time()  # since boot, so that setting the clock does not move it


def signal_descendants(pid: int, number: int) -> None:
    with suppress(psutil.Error):
        for process in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                process.send_signal(number)


def kill_group(leader: subprocess.Popen[bytes]) -> None:
    """Kills a process that was started in a new session, with all that it has started, and waits for it."""
    with suppress(ProcessLookupError):
        os.killpg(leader.pid, signal.SIGKILL)
    leader.wait()


def kill_marked(variable: str, value: str) -> None:
    """Ends the processes that were started with this in their environment, whoever their parent is now."""
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get(variable) == value:
                process.kill()


def is_ancestor(pid: int) -> bool:
    return any(parent.pid == pid for parent in psutil.Process().parents())


def dump_stacks(rank_pid: int, seconds: float) -> None:
    """Has a rank and its workers write their stacks. They take turns, since they share a log and write word by word.

    One that is stopped stays so, or it would finish steps after the others have saved. A worker that was spawned and
    not forked has no handler, and would die of the signal.
    """
    with suppress(psutil.Error):
        rank = psutil.Process(rank_pid)
        tree = [rank, *(each for each in rank.children(recursive=True) if handles(each.pid, DUMP_STACKS))]
        for process in tree:
            with suppress(psutil.Error, OSError):
                name = "the rank" if process is rank else "its worker"
                os.write(2, f"Stacks of {name} (process {process.pid}):\n".encode())
                process.send_signal(DUMP_STACKS)
            time.sleep(seconds / len(tree))


def is_stopped(pid: int) -> bool:
    return _status(pid) == psutil.STATUS_STOPPED


def has_ended(pid: int) -> bool:
    return _status(pid) in (None, psutil.STATUS_ZOMBIE)


def _status(pid: int) -> str | None:
    try:
        return psutil.Process(pid).status()
    except psutil.Error:
        return None


def handles(pid: int, number: int) -> bool:
    return _is_in_mask(pid, number, "SigCgt")


def ignores(pid: int, number: int) -> bool:
    """Whether the process ignores or blocks the signal. One that has ended can be asked until it is reaped."""
    return _is_in_mask(pid, number, "SigIgn", "SigBlk")


def _is_in_mask(pid: int, number: int, *names: str) -> bool:
    with suppress(OSError), open(f"/proc/{pid}/status", errors="replace") as lines:
        return any(int(line.split()[1], 16) >> (number - 1) & 1 for line in lines if line.startswith(names))
    return False


def out_of_memory_kills() -> int:
    """How many processes the kernel has killed since it booted, for a cgroup's limit or for the machine's."""
    with suppress(OSError), open("/proc/vmstat") as lines:
        return sum(int(line.split()[1]) for line in lines if line.startswith("oom_kill "))
    return 0


def signal_when_parent_dies(number: int) -> None:
    _prctl(_PR_SET_PDEATHSIG, number)


def adopt_orphans() -> None:
    """Descendants whose parent dies become our children, so that they can still be found and ended."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)
