"""Where each scene lies in a list of files, so that any of them can be read at once."""

import logging
from collections.abc import Callable, Iterable, Sequence
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jobs.occupancy_flow.progress import Reporter
from jobs.occupancy_flow.storage import cache_folder, digest, published, stamp
from jobs.occupancy_flow.womd.records import Place

logger = logging.getLogger(__name__)

_FORMAT = 2
_THREADS = 8  # Indexing waits on the file system, one seek for each record.


class Index(NamedTuple):
    """Flat arrays: loader workers share them with their rank, where Python objects would be copied into each."""

    places: np.ndarray  # [scenes, 3]: the file's number, the record's number, its offset. Raw records add the window
    ids: np.ndarray  # [scenes], UTF-8; empty strings where only headers were read
    skipped: np.ndarray  # the errors of the records that were left out

    @classmethod
    def of(
        cls, file: int, scenes: Iterable[tuple[Place, str]], skipped: Sequence[str] = (), windows: bool = False
    ) -> "Index":
        found = list(scenes)
        places = np.array([(file, *place[1:]) for place, _ in found], np.int64).reshape(-1, 4)[:, : 4 if windows else 3]
        return cls(places, np.array([name.encode() for _, name in found], np.bytes_), np.array(skipped, np.str_))

    @classmethod
    def join(cls, parts: Iterable["Index"]) -> "Index":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    @classmethod
    def load(cls, path: Path) -> "Index | None":
        """None if the file is missing or damaged."""
        try:
            with path.open("rb") as file, np.lib.npyio.NpzFile(file) as arrays:
                return cls(*(arrays[name] for name in cls._fields))
        except Exception:  # zipfile and NumPy raise a dozen kinds of error between them.
            return None

    def save(self, path: Path) -> None:
        with published(path) as file:
            np.savez(file, places=self.places, ids=self.ids, skipped=self.skipped)


def cache_path(files: Sequence[Path], variant: str) -> Path:
    """In the user's cache, since data folders are often read-only. One file, so that a rank's start costs one read."""
    return cache_folder() / "index" / f"{digest(_FORMAT, variant, [stamp(file) for file in files])}.npz"


def cached_index(files: Sequence[Path], variant: str, scan: Callable[[int, Callable[[], None]], Index]) -> Index:
    """The index from the cache, or from `scan(file_number, tick)`, which calls `tick` after each record."""
    path = cache_path(files, variant)
    if index := Index.load(path):
        return index
    reporter = Reporter("Indexing files", len(files))
    parts = []
    with ThreadPool(_THREADS) as threads:
        for part in threads.imap(lambda number: scan(number, reporter.tick), range(len(files))):
            parts.append(part)
            reporter.done += 1
    index = Index.join(parts)
    try:
        index.save(path)
    except OSError as error:
        logger.warning("The index cannot be cached (%s). Set XDG_CACHE_HOME to a writable, shared folder.", error)
    return index
