"""Plain-text pieces. rich would take longer to lay out a thousand rows than `status` may take in all."""

import os
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path


def table(rows: Sequence[Sequence[object]]) -> str:
    cells = [["-" if cell is None else str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def short_path(path: Path) -> str:
    return str(path).removeprefix(f"{os.getcwd()}/")


def command(name: str, path: Path, *more: str) -> str:
    """As the user would type it."""
    program = "python -m launcher" if sys.argv[0].endswith("__main__.py") else "launcher"
    return f"{program} {shlex.join([name, short_path(path), *more])}"


def warn(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
