"""Writes that survive a kill at any moment, without locks, which network file systems do not all honour."""

import errno
import io
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

Record = dict[str, Any]

RESERVE = "reserve"  # a file in events/, which is deleted to make room on a full disk
RESERVE_BYTES = 64 * 1024
WRITE_BACK_BYTES = 8 * 2**20


class _EagerFile(io.FileIO):
    """Starts the disk on a large file while the rest is still being produced, which leaves fsync little to wait for."""

    _unsent = 0

    def write(self, data: Any) -> int:
        written = super().write(data)
        self._unsent += written
        if self._unsent >= WRITE_BACK_BYTES:
            self._unsent = 0
            with suppress(OSError):  # only a hint
                os.posix_fadvise(self.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return written


@contextmanager
def publishing(path: Path, durable: bool = True) -> Iterator[IO[bytes]]:
    """A file that appears at `path` whole or not at all. A durable one also survives a power cut."""
    if path.is_dir():
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(path))
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")  # writers may be on several nodes
    try:
        with io.BufferedWriter(_EagerFile(partial, "w")) as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        error.filename = error.filename or str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)
    if durable:
        with suppress(OSError):  # some file systems cannot sync a folder
            folder = os.open(path.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)


def write_json(path: Path, value: Any, durable: bool = True) -> None:
    with publishing(path, durable) as file:
        file.write(json.dumps(value, indent=2).encode() + b"\n")


def read_records(path: Path | str) -> list[Record]:
    """The whole lines of a JSON-lines file; a writer that was killed may have left half of one."""
    try:
        with open(path, "rb") as file:
            lines = file.read().splitlines()
    except FileNotFoundError:
        return []
    records = []
    for line in lines:
        try:
            records.append(json.loads(line))
        except ValueError:
            continue
    return records


def flat(record: Record, prefix: str = "", splits_lists: bool = False) -> Iterator[tuple[str, Any]]:
    """Each value with its dotted key. A list is one value, unless it is one of records and `splits_lists`."""
    for name, value in record.items():
        if splits_lists and isinstance(value, list) and all(isinstance(item, dict) for item in value):
            value = dict(enumerate(value))
        if isinstance(value, dict):
            yield from flat(value, f"{prefix}{name}.", splits_lists)
        else:
            yield f"{prefix}{name}", value


def is_disk_full(error: BaseException | None) -> bool:
    codes = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    return any(isinstance(each, OSError) and each.errno in codes for each in with_causes(error))


def with_causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error, and then each one that has led to it."""
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__
