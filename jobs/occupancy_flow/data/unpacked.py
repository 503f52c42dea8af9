"""Plain copies of gzipped record files. gzip has no random access, and training reads records in any order."""

import gzip
import logging
import zlib
from contextlib import suppress
from pathlib import Path

from jobs.occupancy_flow.storage import cache_folder, digest, published, stamp

logger = logging.getLogger(__name__)

_uncached: set[Path] = set()


def unpacked_copy(path: Path) -> Path | None:
    """The copy in the user's cache, made on first use. None if the cache cannot take it."""
    copy = cache_folder() / "unpacked" / digest(stamp(path))
    if copy in _uncached:
        return None
    if not copy.is_file():
        try:
            _unpack(path, copy)
        except OSError as error:
            logger.warning(
                "%s cannot be unpacked into the cache (%s), so it is slow to read. Set XDG_CACHE_HOME to a writable, "
                "shared folder.",
                path,
                error,
            )
            _uncached.add(copy)
            return None
    return copy


def _unpack(path: Path, copy: Path) -> None:
    # The index has named any damage already, and holds only the records before it.
    with published(copy) as plain, gzip.open(path) as packed, suppress(gzip.BadGzipFile, zlib.error, EOFError):
        while chunk := packed.read1():
            plain.write(chunk)
