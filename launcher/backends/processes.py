"""Processes on this machine."""

import ctypes
import os
import signal
import socket
import time
from contextlib import suppress
from typing import Any

import psutil

# Each of these asks a run to save and leave.
STOP_SIGNALS = frozenset({signal.SIGTERM, signal.SIGINT, signal.SIGUSR2})
DUMP_STACKS = signal.SIGUSR1
DUMP_SECONDS = 1.0  # for a rank and all its workers; the supervisor waits longer before it kills them

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def node_name() -> str:
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def identity() -> dict[str, Any]:
    """Names this process for good: ids are reused, so it takes the start time too."""
    return {"host": socket.gethostname(), "pid": os.getpid(), "process_start": _start_of(psutil.Process())}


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


def dump_stacks(rank_pid: int) -> None:
    """Has each of our descendants write its stacks. They take turns, since they share a log and write word by word."""
    descendants = sorted(psutil.Process().children(recursive=True), key=lambda process: process.pid != rank_pid)
    for process in descendants:
        with suppress(psutil.Error, OSError):
            name = "the rank" if process.pid == rank_pid else "its worker"
            os.write(2, f"Stacks of {name} (process {process.pid}):\n".encode())
            process.send_signal(DUMP_STACKS)
            process.send_signal(signal.SIGCONT)
        time.sleep(DUMP_SECONDS / len(descendants))


def signal_when_parent_dies(number: int) -> None:
    _prctl(_PR_SET_PDEATHSIG, number)


def adopt_orphans() -> None:
    """Descendants whose parent dies become our children, so that they can still be found and ended."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)
