"""Several trainings in one command, such as folds. Each has its own checkpoints, and the run's steps count on.

So curves, `status` and trackers know nothing of them. They are not known by their order, since a script may pass over
those that it has finished.
"""

import linecache
import os
import sys
import traceback
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

import msgspec

from launcher.core.attempt import ALL_STEPS, RankAttempt
from launcher.core.digest import exact_digest
from launcher.core.owners import has_state, is_launchers, is_library_file
from launcher.core.plain_values import description_of, digest_of
from launcher.core.variables import loop_variables_at
from launcher.core.world import World
from launcher.errors import UserError
from launcher.runs.directory import Run
from launcher.runs.files import write_json

_HOW_KNOWN = "A training is known by the script's arguments, the line that starts it, and the `for` loops around that."


@dataclass(frozen=True)
class TrainingFiles(Run):
    """The run as a training sees it that has these of its steps, and counts them from 1."""

    steps: range = ALL_STEPS

    def checkpoint(self, step: int) -> Path:
        return super().checkpoint(self.steps.start - 1 + step)

    def recovery_mark(self, step: int) -> Path:
        return super().recovery_mark(self.steps.start - 1 + step)

    def checkpoint_steps(self) -> list[int]:
        before = self.steps.start - 1
        return [step - before for step in super().checkpoint_steps() if max(step, 1) in self.steps]


class Name(msgspec.Struct):
    """What a training is known by. These are digests, since an argument may be a secret."""

    arguments: str
    lines: str
    loops: str


class Training(msgspec.Struct):
    name: Name
    command: str  # a digest, with its code
    attempt: str  # the last that has come to it
    steps_before: int = 0
    end: int | None = None  # the run's step at which it has left its loop
    has_exited: bool = False  # its process, once that was done
    has_a_twin: bool = False


class Trainings:
    """The run's list of them, which only rank 0 reads and writes. All but the last have ended."""

    def __init__(self, run: Run) -> None:
        self._run, self._path = run, run.home / "trainings.json"
        self._all = msgspec.json.decode(self._path.read_bytes(), type=list[Training]) if self._path.exists() else []

    def take_up(self, now: Training) -> tuple[int, int]:
        """Returns the start and stop of the range of the run's steps that belong to this training."""
        index = next((index for index, each in enumerate(self._all) if each.name == now.name), None)
        if index is None:
            index = self._place_for(now)
        elif (known := self._all[index]).has_a_twin or (known.attempt == now.attempt and known.end is not None):
            known.has_a_twin = True  # or a resume that passes over the first would give its weights to the second
            self._write()
            raise UserError(
                f"The command has started a second training that cannot be told from the first. {_HOW_KNOWN} "
                "Pass the fold as an argument, or loop over enumerate(...), and start a new run."
            )
        training, following = self._all[index], self._all[index + 1 :]
        training.name, training.command, training.attempt = now.name, now.command, now.attempt
        if not following:
            training.end, training.has_exited = None, False
        self._write()
        return training.steps_before + 1, following[0].steps_before + 1 if following else ALL_STEPS.stop

    def note_end(self, step: int | None, has_exited: bool = False) -> None:
        """Of the last training. None says that it is to go on."""
        self._all[-1].end, self._all[-1].has_exited = step, has_exited
        self._write()

    def _write(self) -> None:
        write_json(self._path, msgspec.to_builtins(self._all))

    def _place_for(self, now: Training) -> int:
        """For one that is not known. It may be the last under another name, as with a date among its arguments."""
        if not self._all:
            self._all.append(now)
            return 0
        *earlier, last = self._all
        has_same_loops, has_come_by = last.name.loops == now.name.loops, last.attempt == now.attempt
        if not earlier and has_same_loops and last.command != now.command:  # with more steps, say
            return 0
        if last.end is None and has_come_by:  # no UserError: if a shell has passed over a kill, a restart helps
            raise RuntimeError("A second training has begun while the first has not ended. They must take turns.")
        if last.end is None and has_same_loops and all(each.attempt == now.attempt for each in earlier):
            return len(earlier)
        may_be_the_last = has_same_loops and last.name.lines == now.name.lines and not (has_come_by or last.has_exited)
        if last.end is None or (may_be_the_last and not earlier):
            raise UserError(
                f"This is none of the trainings that the run has had, of which the last was cut short. {_HOW_KNOWN} "
                "Keep those the same in every attempt, and resume with --new-code."
            )
        self._keep_last_checkpoint(last)
        now.steps_before = last.end
        self._all.append(now)
        return len(self._all) - 1

    def _keep_last_checkpoint(self, training: Training) -> None:
        """`clean` spares what has a link."""
        files = TrainingFiles(self._run.path, range(training.steps_before + 1, ALL_STEPS.stop))
        for step in files.checkpoint_steps()[-1:]:
            link = self._run.checkpoints / f"training-{len(self._all)}.pt"
            link.unlink(missing_ok=True)
            link.symlink_to(files.checkpoint(step).name)


def take_up_training(attempt: RankAttempt, world: World, process: str) -> None:
    """Finds out which of the command's trainings the caller is starting, and gives the attempt its steps and files."""
    command = attempt.run.config().command

    def take_up() -> tuple[int, int]:
        are_fixed = command and attempt.is_supervised and not command.resume_with
        words = [command.words, command.values, attempt.run.code().name] if command else []
        words += [] if attempt.is_supervised else sys.argv
        start = str(attempt.number) if attempt.is_supervised else process
        return Trainings(attempt.run).take_up(_this_training(sys.argv if are_fixed else [], words, start))

    attempt.steps = range(*world.from_first(take_up))
    attempt.run = TrainingFiles(attempt.run.path, attempt.steps)


def _this_training(arguments: list[str], command: list[Any], attempt: str) -> Training:
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe()) if _is_of_the_script(frame)]
    lines = [*map(_line_of, frames)]
    loops = [_digest_of_variable(frame.f_locals.get(name)) for frame in frames for name in loop_variables_at(frame)]
    main_file = [linecache.getlines(frame.f_code.co_filename) for frame in frames[-1:]]
    return Training(Name(*map(exact_digest, (arguments, lines, loops))), exact_digest([command, main_file]), attempt)


def _is_of_the_script(frame: FrameType) -> bool:
    return not (is_launchers(frame) or is_library_file(frame.f_code.co_filename))


def _line_of(frame: FrameType) -> tuple[str, str, int]:
    """By its text and not its number, so that it outlasts an edit elsewhere."""
    path = frame.f_code.co_filename
    *above, own = [line.strip() for line in linecache.getlines(path)[: frame.f_lineno]] or [str(frame.f_lineno)]
    return os.path.basename(path), own, above.count(own)


def _digest_of_variable(value: Any, depth: int = 4) -> str:
    """Of settings, also in objects. A model's weights may differ from one start to the next."""
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if has_state(value) or callable(value) or not depth:
        return description_of(value)
    if digest := digest_of(value):
        return digest
    parts = value if isinstance(value, list | tuple | dict) else getattr(value, "__dict__", ())
    values = parts.values() if isinstance(parts, dict) else parts
    return exact_digest([description_of(value), *(_digest_of_variable(each, depth - 1) for each in values)])
