"""The names of the variables and attributes that a run's checkpoints keep, for `status`."""

import json
from contextlib import suppress

from launcher.runs.directory import Run
from launcher.runs.files import write_json

_FILE = "kept.json"


def write_kept(run: Run, names: list[str]) -> None:
    write_json(run.events / _FILE, names, durable=False)


def read_kept(run: Run) -> list[str]:
    with suppress(FileNotFoundError, ValueError):  # a node that is lost may leave it empty
        return json.loads((run.events / _FILE).read_bytes())
    return []
