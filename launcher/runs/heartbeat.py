"""Signs of life: the ranks touch one file as they work, and the supervisor watches its time."""

import os
import time
from contextlib import suppress

from launcher.runs.directory import Run

# Imports from a cold network file system can take minutes, and give no sign of life.
START_UP_SECONDS = 300
MAX_BEAT_SECONDS = 60


class Heartbeat:
    """One hung rank soon blocks all the others, so a single file is enough to notice it."""

    def __init__(self, run: Run, hang_seconds: float) -> None:
        self._path = run.heartbeat
        self._interval = min(hang_seconds / 10, MAX_BEAT_SECONDS)
        self._next = 0.0

    def beat(self) -> None:
        if (now := time.monotonic()) >= self._next:
            self._next = now + self._interval
            with suppress(OSError):
                self._path.touch()


class Watchdog:
    """Compares the file's time only with itself, since the clocks of nodes and file servers differ."""

    def __init__(self, run: Run, hang_seconds: float) -> None:
        self._run, self._limit = run, hang_seconds
        self._stamp = last_beat(run)
        self._quiet_seconds = 0.0
        self._last_look = time.monotonic()

    def has_tripped(self, starting: bool) -> bool:
        now = time.monotonic()
        # A long gap between looks means that the whole job was suspended, this process too.
        self._quiet_seconds += min(now - self._last_look, 2.0)
        self._last_look = now
        if (stamp := last_beat(self._run)) != self._stamp:
            self._stamp, self._quiet_seconds = stamp, 0.0
        return self._quiet_seconds > max(self._limit, START_UP_SECONDS * starting)


def last_beat(run: Run) -> float:
    try:
        with run.heartbeat.open("rb") as file:  # opening makes NFS ask the server
            return os.fstat(file.fileno()).st_mtime
    except OSError:
        return 0.0
