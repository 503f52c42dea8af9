"""A logger as users write one, and readers for what the shipped ones have stored."""

import json
import os
import time
from pathlib import Path

import launcher
from launcher.runs.directory import Run


class Diary(launcher.Logger):
    """Writes down each call. It raises while `PATH.down` exists, and does not return while `PATH.slow` does."""

    def __init__(self, path):
        self.path = Path(path)

    def note(self, *call):
        if self.path.with_suffix(".down").exists():
            raise ConnectionError(f"https://me:hunter2@tracker.invalid refused {os.environ.get('TRACKER_TOKEN')}")
        while self.path.with_suffix(".slow").exists():
            time.sleep(0.05)
        with self.path.open("a") as file:
            file.write(json.dumps(call) + "\n")

    def start(self, run):
        self.note("start", run.id, dict(run.settings))

    def scalars(self, step, values):
        self.note("scalars", step, values)

    def picture(self, step, name, pixels):
        self.note("picture", step, name, pixels.shape)

    def close(self, state):
        self.note("close", state)


def calls(path, kind):
    lines = path.read_text().splitlines() if path.exists() else []
    return [call[1:] for call in map(json.loads, lines) if call[0] == kind]


def offline_wandb_records(run):
    """Of all its files, oldest first."""
    from wandb.proto.wandb_internal_pb2 import Record

    for path in sorted(Run(run).loggers.glob("wandb/wandb/offline-run-*/*.wandb")):
        data, at, pieces = path.read_bytes(), 7, b""  # LevelDB's log format, after a header
        while at + 7 <= len(data):
            if (left := -at % 32768) in range(1, 7):
                at += left
                continue
            length, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
            pieces, at = pieces + data[at + 7 : at + 7 + length], at + 7 + length
            if kind in (1, 4):
                yield Record.FromString(pieces)
                pieces = b""


def offline_wandb_rows(run):
    rows = (record.history.item for record in offline_wandb_records(run) if record.HasField("history"))
    return [{item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in row} for row in rows]


def files_with(text, folder):
    return [path for path in folder.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]
