"""Signs of life: the ranks touch one file as they work, and the supervisor watches its time."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from launcher.runs.directory import Run

# Imports from a cold network file system can take minutes, and give no sign of life.
START_UP_SECONDS = 300
MAX_BEAT_SECONDS = 60

_OF_SUPERVISOR = "supervisor-heartbeat"


class Heartbeat:
    """Touches the run's heartbeat file. One hung rank soon blocks all the others, so they can share one file."""

    def __init__(self, run: Run, hang_seconds: float, of_supervisor: bool = False) -> None:
        """The supervisor has a file of its own, since a command's ranks need not touch theirs."""
        self._path = run.events / _OF_SUPERVISOR if of_supervisor else run.heartbeat
        self._interval = min(hang_seconds / 10, MAX_BEAT_SECONDS)
        self._next = 0.0

    def beat(self) -> None:
        if (now := time.monotonic()) >= self._next:
            self._next = now + self._interval
            with suppress(OSError):
                self._path.touch()


class Watchdog:
    """Trips when `read_stamp` has given the same value for too long.

    It compares a file's time only with itself, since the clocks of nodes and file servers differ.
    """

    def __init__(self, read_stamp: Callable[[], object], hang_seconds: float) -> None:
        self._read_stamp, self._limit = read_stamp, hang_seconds
        self._stamp = read_stamp()
        self._is_starting = True
        self._quiet_seconds = 0.0
        self._last_look = time.monotonic()

    def has_tripped(self, starting: bool | None = None) -> bool:
        """Whether it has been quiet for too long. Start-up gets longer, and by default lasts until the first beat."""
        now = time.monotonic()
        # A long gap between looks means that the whole job was suspended, this process too.
        self._quiet_seconds += min(now - self._last_look, 2.0)
        self._last_look = now
        if (stamp := self._read_stamp()) != self._stamp:
            self._stamp, self._quiet_seconds, self._is_starting = stamp, 0.0, False
        starting = self._is_starting if starting is None else starting
        return self._quiet_seconds > max(self._limit, START_UP_SECONDS * starting)


def last_beat(run: Run) -> float:
    """When any of the run's processes was last known to be alive."""
    return max(modification_time(run.heartbeat), modification_time(run.events / _OF_SUPERVISOR))


def modification_time(path: Path) -> float:
    """When a file was last changed, or 0 if there is none."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # opening makes NFS ask the server
    except OSError:
        return 0.0
    try:
        return os.fstat(descriptor).st_mtime
    finally:
        os.close(descriptor)
