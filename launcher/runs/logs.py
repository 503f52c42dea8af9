"""Writing and reading the plain-text logs."""

import codecs
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

DEBUGGER_PROMPT = ("(Pdb) ", "ipdb> ")
PIECE_BYTES = 2**20


def log_plainly(level: int = logging.INFO) -> None:
    """Timestamped lines on standard output, for a process that belongs to a run."""
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S", stream=sys.stdout)
    logging.getLogger().setLevel(level)


def append_line(path: Path, text: str) -> None:
    """On a line of its own, also after a progress bar or a process that was killed in mid-word."""
    is_at_line_start = Tail(path).read(1) in ("", "\n")
    with path.open("ab") as file:
        file.write(os.fsencode(f"{text}\n" if is_at_line_start else f"\n{text}\n"))


class Tail:
    """Reads what has been added to a file, which need not exist yet."""

    def __init__(self, path: Path, from_end: bool = False) -> None:
        self.path = path
        self._position = path.stat().st_size if from_end and path.exists() else 0
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def read(self, last_bytes: int | None = None) -> str:
        """The text that is new since the last call. With `last_bytes`, only the end of it."""
        try:
            with self.path.open("rb") as file:
                if last_bytes is not None:
                    self._position = max(self._position, file.seek(0, os.SEEK_END) - last_bytes)
                file.seek(self._position)
                data = file.read()
        except FileNotFoundError:
            return ""
        self._position += len(data)
        return self._decoder.decode(data)

    def pieces(self) -> Iterator[str]:
        """All that is new, a little at a time. It ends even if the file grows faster than it is read."""
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            end = file.seek(0, os.SEEK_END)
            file.seek(self._position)
            while self._position < end and (data := file.read(PIECE_BYTES)):
                self._position += len(data)
                yield self._decoder.decode(data)
