"""What can be told from outside about a command that reports no steps: whether it is alive, and whether it saves."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from launcher.config.placeholders import fill
from launcher.config.schema import Command
from launcher.runs.directory import Run
from launcher.runs.events import read_progress
from launcher.runs.heartbeat import modification_time

HEALTHY_SECONDS = 300
MAX_ENTRIES = 10_000  # to look at in one folder and below it, which may hold data too

_CHECKPOINT = re.compile(r"\.(pt|pth|safetensors|distcp|pkl)$|ckpt|checkpoint|snapshot|state", re.IGNORECASE)


class ScriptSigns:
    def __init__(self, run: Run, attempt: int, command: Command, tasks: int) -> None:
        self.run, self.attempt, self.command, self.tasks = run, attempt, command, tasks
        self._start = time.monotonic()
        self._checkpoints_at_start = self._checkpoints()

    @property
    def is_a_guess(self) -> bool:
        """Whether progress has to be guessed: the command reports no steps, and has not said where it saves."""
        return self.command.checkpoints is None and read_progress(self.run, self.attempt) is None

    def has_saved(self) -> bool:
        return bool(self._checkpoints() - self._checkpoints_at_start)

    def has_run_for_long(self) -> bool:
        return time.monotonic() - self._start > HEALTHY_SECONDS

    def stamp(self) -> object:
        """A value that changes with each sign of life, for the watchdog."""
        if self.command.watch == "output":
            paths = [self.run.rank_log(task) for task in range(self.tasks)]
        else:
            paths = list(_files_at(self._path(self.command.watch or "")))
        return max(map(modification_time, paths), default=0.0)

    def _checkpoints(self) -> set[tuple[Path, float]]:
        if self.command.checkpoints:
            paths = list(_files_at(self._path(self.command.checkpoints)))
        else:
            ours = (self.run.events, self.run.logs, self.run.home / "slurm")
            paths = [
                path
                for top in (self.run.path, self.run.working_folder(self.command.folder))
                for path in _files_at(top)
                if _CHECKPOINT.search(str(path.relative_to(top))) and path.parent not in ours
            ]
        return {(path, stamp) for path in paths if (stamp := modification_time(path))}

    def _path(self, text: str) -> Path:
        return self.run.working_folder(self.command.folder) / os.path.expanduser(
            fill(text, {"run": self.run.path, **self.command.values})
        )


def _files_at(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
        return
    with suppress(OSError):  # the command may be pruning it
        yield from islice((Path(top, name) for top, _, names in os.walk(path) for name in names), MAX_ENTRIES)
