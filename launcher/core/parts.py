"""Files that a checkpoint refers to. They are written first, so a checkpoint that exists has all its parts."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import google_crc32c

Parts = dict[str, int]  # each file's checksum, by its path below the checkpoints' folder

Empty = Callable[[dict[str, Any]], Any]  # makes a tensor for a sharded one's mark, which has its `shape` and `dtype`
_BLOCK_BYTES = 2**22


def checksum(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            value = google_crc32c.extend(value, block)
    return value


def damage_in_parts(folder: Path, parts: Mapping[str, int]) -> str | None:
    for name, expected in parts.items():
        if not (folder / name).is_file():
            return f"its part {name} is missing"
        if checksum(folder / name) != expected:
            return f"the checksum of its part {name} does not match"
    return None


def other_parts(folder: Path, needed: Iterable[str]) -> list[Path]:
    """The entries of `folder` that none of the `needed` parts lies in."""
    kept = {Path(name).parts[1] for name in needed}
    return sorted(entry for entry in folder.iterdir() if entry.name not in kept)
