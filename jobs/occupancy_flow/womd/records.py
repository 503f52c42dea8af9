"""TFRecord files. A record is its length (8 bytes), the length's checksum (4), the data and the data's checksum (4)."""

import gzip
import logging
import os
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import BinaryIO, NamedTuple, cast

import google_crc32c

from launcher import UserError

logger = logging.getLogger(__name__)

_HEADER = struct.Struct("<8s4s")
_CHECKSUM_BYTES = 4
FRAMING_BYTES = _HEADER.size + _CHECKSUM_BYTES
MAX_RECORD_BYTES = 2**26  # A scene takes 1 to 3 MB.
_HOW_TO_SKIP = ", or leave bad records out with `prepare --skip-bad` or, in a new run, `skip_bad`"
WHOLE_FILE = range(2**63 - 1)


class BadRecord(UserError):
    """A record that is damaged or of the wrong kind."""


class Place(NamedTuple):
    """Where a record is. Records are numbered from 0 in each file."""

    path: Path
    number: int
    offset: int  # In a gzipped file, of the unpacked bytes.
    window: int = 0  # Which of the record's scenes is meant, if it has several.

    def bad(self, problem: object) -> BadRecord:
        return BadRecord(f"{self.path}, record {self.number}: {problem}")


@dataclass
class Skips:
    """Stops at a bad record or, if `allowed`, keeps its error and goes on."""

    allowed: bool = False
    errors: list[str] = field(default_factory=list)
    hint: bool = True  # Whether the user could have allowed it.

    @contextmanager
    def guard(self) -> Iterator[None]:
        try:
            yield
        except BadRecord as error:
            if not self.allowed:
                raise UserError(f"{error}. Replace the file{_HOW_TO_SKIP if self.hint else ''}.") from None
            self.errors.append(str(error))

    def report(self) -> None:
        for error in self.errors:
            logger.warning("Skipped %s", error)
        if self.errors:
            logger.warning("Bad records skipped: %d", len(self.errors))


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def write_record(file: BinaryIO, data: bytes) -> None:
    length = struct.pack("<Q", len(data))
    file.writelines([length, _checksum(length), data, _checksum(data)])


def is_gzip(path: Path) -> bool:
    with path.open("rb", buffering=0) as file:
        start = file.read(_HEADER.size)
    # A plain record's length can begin with gzip's magic bytes, but then its checksum follows.
    return start[:2] == b"\x1f\x8b" and start[8:] != _checksum(start[:8])


def _read(file: BinaryIO, size: int, place: Place) -> bytes:
    try:
        return file.read(size)
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise place.bad(f"the gzip stream is damaged ({error}), and nothing after it can be read") from None


def _read_length(file: BinaryIO, place: Place) -> int | None:
    """The length in the next header, once it is safe to read that much. None at the end of the file."""
    header = _read(file, _HEADER.size, place)
    if not header:
        if place.offset == 0:
            raise place.bad("the file is empty")
        return None
    if len(header) < _HEADER.size:
        raise place.bad("the file is truncated inside the record's header")
    packed, checksum = _HEADER.unpack(header)
    if checksum != _checksum(packed):
        cause = "this is not a TFRecord file, or its header is corrupt" if place.offset == 0 else "corrupt header"
        raise place.bad(f"{cause}, and nothing after it can be read")
    (length,) = struct.unpack("<Q", packed)
    if length > MAX_RECORD_BYTES:
        raise place.bad(f"the header claims {length:,} bytes, which no scene has, and nothing after it can be read")
    end = place.offset + length + FRAMING_BYTES
    if not isinstance(file, gzip.GzipFile) and end > os.fstat(file.fileno()).st_size:
        raise place.bad("the file is truncated")
    return length


def _verified(body: bytes, length: int, place: Place) -> bytes:
    if len(body) < length + _CHECKSUM_BYTES:
        raise place.bad("the file is truncated")
    data = body[:length]
    if body[length:] != _checksum(data):
        raise place.bad("corrupt data (the checksum does not match)")
    return data


def _open(path: Path) -> BinaryIO:
    return cast(BinaryIO, gzip.open(path) if is_gzip(path) else path.open("rb"))


def read_record(place: Place, unpacked: Path | None = None) -> bytes:
    """One verified record. A gzipped file is unpacked up to that record, unless its `unpacked` copy is given."""
    with _open(unpacked or place.path) as file:
        file.seek(place.offset)
        length = _read_length(file, place) or 0
        return _verified(_read(file, length + _CHECKSUM_BYTES, place), length, place)


def record_places(path: Path) -> Iterator[Place]:
    """The records of an uncompressed file, from their headers alone."""
    with path.open("rb", buffering=0) as file:
        for number in count():
            place = Place(path, number, file.tell())
            length = _read_length(file, place)
            if length is None:
                return
            file.seek(length + _CHECKSUM_BYTES, os.SEEK_CUR)
            yield place


def read_records(path: Path, skips: Skips, span: range = WHOLE_FILE) -> Iterator[tuple[Place, bytes]]:
    """The verified records that start within `span`, a range of bytes.

    A damaged header ends the file, and counts as one bad record of the span that holds it.
    """
    with _open(path) as file, skips.guard():
        for number in count():
            place = Place(path, number, file.tell())
            if place.offset >= span.stop:
                return
            try:
                length = _read_length(file, place)
            except BadRecord:
                if place.offset in span:
                    raise
                return
            if length is None:
                return
            if place.offset not in span:
                file.seek(length + _CHECKSUM_BYTES, os.SEEK_CUR)
                continue
            body = _read(file, length + _CHECKSUM_BYTES, place)
            with skips.guard():
                yield place, _verified(body, length, place)
