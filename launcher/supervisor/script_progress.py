"""Whether a command that reports no steps gets on, and the words with which it resumes.

With command.checkpoints, an attempt has made progress if it changed them, unless it was seen to start over. Without
it, an attempt has made progress once a later one has read a file that it wrote.
"""

import glob
import json
import os
import re
import shlex
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from launcher.config.placeholders import fill
from launcher.config.schema import Command
from launcher.runs.directory import Run
from launcher.runs.events import record_event
from launcher.runs.heartbeat import modification_time
from launcher.runs.history import Attempt
from launcher.runs.protocol import Progressed
from launcher.supervisor import probes
from launcher.supervisor.program import Program

LATE_WRITE_SECONDS = 60  # after an attempt was last heard of
COMPARED_FILES = 64  # the newest, whose content is compared. For older ones a new time is a change
COMPARED_BYTES = 2**18  # at each end of a file. At its end, torch.save lists a checksum of each tensor


class File(NamedTuple):
    path: str
    time: float
    size: int


class ScriptProgress:
    """Made at the start of an attempt. `earlier` has the attempts of all submissions."""

    def __init__(self, run: Run, attempt: int, command: Command, earlier: Sequence[Attempt]) -> None:
        self.run, self.attempt, self.command, self.earlier = run, attempt, command, earlier
        self._loads = run.attempt_file(attempt, "loads")
        self._ours = [str(folder) for folder in (run.home, run.events, run.logs) if folder != run.path]
        self._checkpoints = self._find(command.checkpoints)
        files = sorted(self._files(self._checkpoints), key=lambda file: file.time)
        self.times = {file.path: file.time for file in files}  # at the start
        self._contents = {file.path: _content(file) for file in files[-COMPARED_FILES:]}
        self._has_progressed = False

    @property
    def checkpoint(self) -> str | None:
        return _newest(self._checkpoints)

    def resuming(self, program: Program) -> Program:
        """The program with the words of --resume-with, if there is a checkpoint. All ranks get the same one."""
        return self._resuming_from(self.checkpoint, program)

    def resuming_now(self, program: Program) -> Program:
        """The same for an attempt that would begin now."""
        return self._resuming_from(_newest(self._find(self.command.resume_with and self.command.checkpoints)), program)

    def _resuming_from(self, checkpoint: str | None, program: Program) -> Program:
        if not (self.command.resume_with and checkpoint and program.script):
            return program
        script = replace(program.script, values=program.script.values | {"checkpoint": checkpoint})
        return replace(program, command=(*program.command, *shlex.split(self.command.resume_with)), script=script)

    def probe_variables(self) -> dict[str, str]:
        """Has the command's Pythons note whether they read what an earlier attempt wrote."""
        attempts = self.earlier if self.command.checkpoints else self._unused_attempts()
        if not attempts or any(each.end_step is not None for each in self.earlier):
            return {probes.LOADS: ""}
        now = modification_time(self.run.attempt_file(self.attempt))  # by the file server's clock
        until = min(now, attempts[-1].end_time + LATE_WRITE_SECONDS)
        ours = [f"{folder}/" for folder in self._ours]
        probe = {"record": str(self._loads), "since": attempts[0].start_time, "until": until, "ours": ours}
        return {probes.LOADS: json.dumps(probe)}

    def update(self) -> bool:
        """Records what has come to light, and returns whether this attempt is known to have made progress."""
        if self.command.checkpoints is None:
            self._credit_earlier_attempt()
        elif not self._has_progressed and not self._has_ignored_checkpoint() and self._has_saved():
            self._has_progressed = True
            record_event(self.run.attempt_file(self.attempt), Progressed())
        return self._has_progressed

    def starts_over(self) -> bool:
        """Whether all that is known says that the next attempt would begin from nothing. Call `update` first."""
        if self.command.checkpoints is None:
            return not any(each.made_progress for each in self.earlier)
        return not self._find(self.command.checkpoints) or (self._has_ignored_checkpoint() and self._has_saved())

    def sign_of_life(self, tasks: int) -> float:
        """Changes with what command.watch names. A log that has only been made says nothing yet."""
        if self.command.watch == "output":
            return sum(_size_of(self.run.rank_log(task)) for task in range(tasks))
        newest = max(self._files(self._find(self.command.watch, even_empty=True)), key=lambda f: f.time, default=None)
        return modification_time(Path(newest.path)) if newest else 0.0

    def _unused_attempts(self) -> Sequence[Attempt]:
        used = [index for index, each in enumerate(self.earlier) if each.made_progress]
        return self.earlier[used[-1] + 1 :] if used else self.earlier

    def _credit_earlier_attempt(self) -> None:
        written = max(self._load_times(), default=0.0)
        if authors := [each for each in self._unused_attempts() if each.start_time < written]:
            authors[-1].has_progressed = True
            record_event(self.run.attempt_file(authors[-1].number), Progressed())

    def _has_ignored_checkpoint(self) -> bool:
        """Only where it could be seen: in a Python, and unless the user has said how it resumes."""
        has_one = any(each.made_progress for each in self.earlier)
        return has_one and self.command.resume_with is None and self._loads.exists() and not self._load_times()

    def _load_times(self) -> list[float]:
        with suppress(FileNotFoundError, ValueError):
            return [float(line) for line in self._loads.read_text().split()]
        return []

    def _has_saved(self) -> bool:
        return any(
            file.time != self.times.get(file.path)
            and (file.path not in self._contents or _content(file) != self._contents[file.path])
            for file in self._files(self._find(self.command.checkpoints))
        )

    def _find(self, pattern: str | None, even_empty: bool = False) -> dict[str, list[File]]:
        """The files in each match of a path or a glob, for the matches that have any."""
        if pattern is None:
            return {}
        values, folder = {"run": self.run.path, **self.command.values}, self.run.working_folder(self.command.folder)
        literal = os.path.join(folder, os.path.expanduser(fill(pattern, values)))
        escaped = os.path.expanduser(fill(pattern, {name: glob.escape(str(value)) for name, value in values.items()}))
        matches = [literal] if os.path.exists(literal) else glob.glob(escaped, root_dir=folder, recursive=True)
        found = {
            (path := os.path.join(folder, match)): [file for file in self._files_at(path) if file.size or even_empty]
            for match in matches
        }
        return {path: files for path, files in found.items() if files}

    def _files_at(self, path: str) -> Iterator[File]:
        """Without launcher's own, since the path may be the whole run directory."""
        paths = [path] if os.path.isfile(path) else []
        for top, folders, names in os.walk(path):
            folders[:] = [name for name in folders if os.path.join(top, name) not in self._ours]
            paths += [os.path.join(top, name) for name in names]
        for each in paths:
            with suppress(OSError):  # the command may be pruning them
                status = os.stat(each)
                yield File(each, status.st_mtime, status.st_size)

    @staticmethod
    def _files(matches: dict[str, list[File]]) -> list[File]:
        return [file for files in matches.values() for file in files]


def _newest(checkpoints: dict[str, list[File]]) -> str | None:
    """Among the matches of one time, the one with the highest number."""

    def age(match: str) -> tuple[float, list[int]]:
        return max(file.time for file in checkpoints[match]), [*map(int, re.findall(r"\d+", match))]

    return max(checkpoints, key=age, default=None)


def _size_of(path: Path) -> int:
    with suppress(OSError), path.open("rb") as file:  # opening makes NFS ask the server
        return file.seek(0, os.SEEK_END)
    return 0


def _content(file: File) -> tuple[int, int, int] | None:
    with suppress(OSError), open(file.path, "rb") as stream:
        start = zlib.crc32(stream.read(COMPARED_BYTES))
        stream.seek(max(0, file.size - COMPARED_BYTES))
        return file.size, start, zlib.crc32(stream.read(COMPARED_BYTES))
    return None
