"""How much memory a run could still take on this node, by every limit that could end it."""

import functools
import math
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from launcher.supervisor.sampling import Allocated

CPU_SHARE = 0.005  # of one core, at most, for watching

_OWN_CGROUPS = Path("/proc/self/cgroup")
# For cgroups v2 and v1: the folder, the files of the limits and of the use, and how memory.stat begins its names.
_CGROUPS = {
    "": ("/sys/fs/cgroup", ("memory.max", "memory.high"), "memory.current", ""),
    "memory": ("/sys/fs/cgroup/memory", ("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_"),
}


class MemoryWatch:
    def __init__(self, allocated: Allocated, wanted_bytes: int) -> None:
        self._allocated, self._wanted_bytes = allocated, wanted_bytes
        self._next_look = 0.0

    def has_run_short(self) -> bool:
        if time.monotonic() < self._next_look:
            return False
        before = time.thread_time()
        is_short = free_bytes(self._allocated) < self._wanted_bytes
        self._next_look = time.monotonic() + (time.thread_time() - before) / CPU_SHARE
        return is_short


def free_bytes(allocated: Allocated) -> float:
    cgroups = list(_cgroups())
    free = [psutil.virtual_memory().available, _free_to_commit(), *(limit - used for limit, used in cgroups)]
    if allocated.memory_bytes and all(limit > allocated.memory_bytes for limit, _ in cgroups):
        free.append(allocated.memory_bytes - _resident_bytes(allocated.marks))
    return min(free)


def _cgroups() -> Iterator[tuple[int, int]]:
    """Each limit above this process, with what is used of it but for files that the kernel can drop."""
    for line in _OWN_CGROUPS.read_text().splitlines():
        _, controller, own = line.split(":", 2)
        if controller not in _CGROUPS:
            continue
        top, limits, usage, prefix = _CGROUPS[controller]
        for folder in (Path(f"{top}{each}") for each in (own, *Path(own).parents)):
            for name in limits:
                with suppress(OSError, ValueError, KeyError):  # the second is for `max`
                    limit, counts = int((folder / name).read_text()), _counts(folder / "memory.stat")
                    files = counts[f"{prefix}active_file"] + counts[f"{prefix}inactive_file"]
                    yield limit, int((folder / usage).read_text()) - files


def _free_to_commit() -> float:
    """A kernel that does not overcommit refuses memory long before it is used up."""
    with suppress(OSError):
        if Path("/proc/sys/vm/overcommit_memory").read_text().strip() == "2":
            counts = _counts(Path("/proc/meminfo"))
            return (counts["CommitLimit:"] - counts["Committed_AS:"]) * 1024
    return math.inf


def _resident_bytes(marks: tuple[str, ...]) -> int:
    """Of all the allocation's processes, as a scheduler without cgroups adds it up before it kills them."""
    total = 0
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            total += process.memory_info().rss if _has_marks(process, marks) else 0
    return total


@functools.lru_cache(maxsize=2**14)
def _has_marks(process: psutil.Process, marks: tuple[str, ...]) -> bool:
    with suppress(psutil.AccessDenied):
        variables = process.environ()
        return all(variables.get(name) == os.environ.get(name) for name in marks)
    return False


def _counts(path: Path) -> dict[str, int]:
    return {name: int(count) for name, count, *_ in map(str.split, path.read_text().splitlines())}
