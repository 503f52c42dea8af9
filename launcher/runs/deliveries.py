"""How far each of a run's loggers has got."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from launcher.runs.directory import Run
from launcher.runs.files import write_json

_FILE = "delivery.json"


class Delivery(msgspec.Struct, frozen=True):
    owner: str = ""  # the process that delivers. A later one takes over
    step: int = -1  # of the last values
    names: list[str] | None = None  # those of that step, which may get more; None for all
    pictures: dict[str, int] = {}  # the step of the last of each
    error: str | None = None  # why it is behind
    settings: str = ""  # a digest of those, and of the code, under which the last values were made
    replaced: int = 0  # how many runs of the tracker's have been left for a new one


def logger_folders(run: Run, names: Sequence[str]) -> list[Path]:
    """A folder for each entry of `loggers`, named after its class."""
    folders, seen = [], Counter[str]()
    for name in names:
        seen[short := re.split(r"\W", name)[-1]] += 1
        folders.append(run.loggers / (short if seen[short] == 1 else f"{short}-{seen[short]}"))
    return folders


def read_delivery(folder: Path) -> Delivery:
    with suppress(FileNotFoundError, msgspec.DecodeError):
        return msgspec.json.decode((folder / _FILE).read_bytes(), type=Delivery)
    return Delivery()


def write_delivery(folder: Path, delivery: Delivery) -> None:
    write_json(folder / _FILE, msgspec.to_builtins(delivery), durable=False)


def logger_errors(run: Run) -> dict[str, str]:
    """The error of each logger that is behind, by its name."""
    names = sorted(os.listdir(run.loggers)) if run.loggers.is_dir() else []
    return {name: error for name in names if (error := read_delivery(run.loggers / name).error)}
