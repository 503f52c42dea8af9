"""Several trainings in one command, such as folds. Each has its own checkpoints, and the run's steps count on."""

import ast
import linecache
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

import msgspec

from launcher.core.attempt import ALL_STEPS
from launcher.core.digest import exact_digest
from launcher.core.owners import has_state, is_library_file
from launcher.core.plain_values import description_of, digest_of
from launcher.errors import UserError
from launcher.runs.directory import Run
from launcher.runs.files import write_json

_HOW_KNOWN = "A training is known by the script's arguments, the line that starts it, and the `for` loops around that."
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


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


class Training(msgspec.Struct):
    key: str  # these two are digests, since an argument may be a secret
    command: str  # with its code
    attempt: str  # the last that has come to it
    steps_before: int = 0
    end: int | None = None  # the run's step at which it has left its loop


class Trainings:
    """The run's list of them, which only rank 0 reads and writes. All but the last have ended."""

    def __init__(self, run: Run) -> None:
        self._run, self._path = run, run.home / "trainings.json"
        self._all = msgspec.json.decode(self._path.read_bytes(), type=list[Training]) if self._path.exists() else []

    def take_up(self, now: Training) -> tuple[int, int]:
        """Returns the start and stop of the range of the run's steps that belong to this training."""
        index = next((index for index, each in enumerate(self._all) if each.key == now.key), None)
        if index is None:
            index = self._place_for(now)
        elif (earlier := self._all[index]).attempt == now.attempt and earlier.end is not None:
            raise UserError(
                f"The command has started a second training that cannot be told from the first. {_HOW_KNOWN} "
                "Pass the fold as an argument, or loop over enumerate(...)."
            )
        training, following = self._all[index], self._all[index + 1 :]
        training.key, training.command, training.attempt = now.key, now.command, now.attempt
        self.note_end(self._all[-1].end if following else None)
        return training.steps_before + 1, following[0].steps_before + 1 if following else ALL_STEPS.stop

    def note_end(self, step: int | None) -> None:
        """Of the last training. None says that it is to go on."""
        self._all[-1].end = step
        write_json(self._path, msgspec.to_builtins(self._all))

    def _place_for(self, now: Training) -> int:
        """For one that is not known. It may be the last under another name, as with a date among its arguments."""
        if not self._all:
            self._all.append(now)
            return 0
        *earlier, last = self._all
        is_new_command = not earlier and last.command != now.command  # with more steps, say
        if last.end is not None and not is_new_command:
            self._keep_last_checkpoint(last)
            now.steps_before = last.end
            self._all.append(now)
        elif last.attempt == now.attempt:  # no UserError: after a kill that a shell has passed over, a restart helps
            raise RuntimeError("A second training has begun while the first has not ended. They must take turns.")
        elif any(each.attempt != now.attempt for each in earlier):
            raise UserError(
                f"The run has had {len(self._all)} trainings, and this is none of them. {_HOW_KNOWN} "
                "Keep those the same in every attempt, or start a new run."
            )
        return len(self._all) - 1

    def _keep_last_checkpoint(self, training: Training) -> None:
        """`clean` spares what has a link."""
        files = TrainingFiles(self._run.path, range(training.steps_before + 1, ALL_STEPS.stop))
        for step in files.checkpoint_steps()[-1:]:
            link = self._run.checkpoints / f"training-{len(self._all)}.pt"
            link.unlink(missing_ok=True)
            link.symlink_to(files.checkpoint(step).name)


def this_training(arguments: list[str], command: list[Any], attempt: str) -> Training:
    """The one that the caller is starting."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe()) if _is_of_the_script(frame)]
    place = [[*_line_of(frame), *_loop_values(frame)] for frame in frames]
    main_file = [linecache.getlines(frame.f_code.co_filename) for frame in frames[-1:]]
    return Training(exact_digest([arguments, place]), exact_digest([command, main_file]), attempt)


def _is_of_the_script(frame: FrameType) -> bool:
    is_ours = str(frame.f_globals.get("__name__")).startswith("launcher.")
    return not (is_ours or is_library_file(frame.f_code.co_filename))


def _line_of(frame: FrameType) -> tuple[str, str, int]:
    """By its text and not its number, so that it outlasts an edit elsewhere."""
    path = frame.f_code.co_filename
    *above, own = [line.strip() for line in linecache.getlines(path)[: frame.f_lineno]] or [str(frame.f_lineno)]
    return os.path.basename(path), own, above.count(own)


def _loop_values(frame: FrameType) -> Iterator[str]:
    with suppress(SyntaxError):  # a notebook's cell
        for node in ast.walk(ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))):
            loops: list[Any] = (
                node.generators if isinstance(node, _COMPREHENSIONS) else [node] * isinstance(node, ast.For)
            )
            if loops and node.lineno <= frame.f_lineno <= node.end_lineno:  # type: ignore[attr-defined]
                names = (each.id for loop in loops for each in ast.walk(loop.target) if isinstance(each, ast.Name))
                yield from (_digest_of_variable(frame.f_locals.get(name)) for name in names)


def _digest_of_variable(value: Any) -> str:
    """A model's weights may differ from one start to the next."""
    is_settings = not (has_state(value) or callable(value))
    return (is_settings and (digest_of(value) or digest_of(getattr(value, "__dict__", value)))) or description_of(value)
