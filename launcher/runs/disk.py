"""What files take on the disk."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from launcher.runs.directory import Run


class DiskUse(NamedTuple):
    total_bytes: int
    checkpoint_bytes: int

    def __str__(self) -> str:
        return size(self.total_bytes) + (
            f", of which checkpoints {size(self.checkpoint_bytes)}" if self.checkpoint_bytes else ""
        )


def disk_use(run: Run) -> DiskUse:
    linked = [run.checkpoints] if run.checkpoints.is_symlink() else []  # to a larger disk
    return DiskUse(bytes_in(run.path, *linked), bytes_in(run.checkpoints))


def bytes_in(*paths: Path) -> int:
    """The size of all files below `paths`. Hard links count once, and symbolic links are not followed."""
    return sum({(file.st_dev, file.st_ino): file.st_size for path in paths for file in _files(path)}.values())


def bytes_freed_by(paths: Iterable[Path]) -> int:
    """What deleting `paths` would free. A file with a hard link elsewhere, as in a branch, frees nothing."""
    names = Counter((file.st_dev, file.st_ino, file.st_nlink, file.st_size) for path in paths for file in _files(path))
    return sum(length for (_, _, links, length), removed in names.items() if removed >= links)


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.2f} TB"


def _files(path: Path) -> Iterator[os.stat_result]:
    names = (os.path.join(folder, name) for folder, _, files in os.walk(path) for name in files)
    for name in names if path.is_dir() else [str(path)]:
        with suppress(OSError):  # a live run has just removed it
            yield os.lstat(name)
