"""What a supervisor runs on each rank."""

from __future__ import annotations

import json
import sys
from typing import TYPE_CHECKING

import msgspec

from launcher.runs.history import read_history

if TYPE_CHECKING:
    from launcher.config.schema import Config
    from launcher.runs.directory import Run

RESCUE_SECONDS = 300  # for the survivors of a fault to save


class Script(msgspec.Struct, frozen=True):
    """The facts about a user's own command, which may know nothing of launcher."""

    folder: str  # where it works
    notice: str | None  # the name of the signal that asks it to save and leave
    per_node: bool
    nodes: int
    ranks_per_node: int
    values: dict[str, str]  # of the swept placeholders
    python: str | None = None  # a shell command line to put in place of a first word `python`
    is_distributed: bool = False  # even as one process, which then gets a rank's variables

    @property
    def ranks(self) -> int:
        return self.nodes * self.ranks_per_node


class Program(msgspec.Struct, frozen=True):
    """The command of each rank.

    Without `script`, it is launcher's own and follows runs/protocol.py: it says when it handles signals, reports its
    progress and records its end.
    """

    command: tuple[str, ...]
    script: Script | None = None

    def as_argument(self) -> str:
        return json.dumps(msgspec.to_builtins(self))

    @classmethod
    def from_argument(cls, text: str) -> Program:
        return msgspec.convert(json.loads(text), cls)


def program_of(config: Config, run: Run, was_a_range: bool = False) -> Program:
    """The program that trains or evaluates a run."""
    command, resources = config.command, config.resources
    python = None if resources.local else config.slurm.python
    if command is None:
        return python_module("launcher.job", python=python)
    notice = None if command.signal == "none" else f"SIG{command.signal}"
    layout = command.per_node, resources.node_counts[0], resources.ranks_per_node
    folder = str(run.working_folder(command.folder))
    is_distributed = (
        was_a_range or bool(resources.procs) or any((each.ranks or 1) > 1 for each in read_history(run).attempts)
    )
    return Program(tuple(command.words), Script(folder, notice, *layout, command.values, python, is_distributed))


def through_shell(line: str) -> tuple[str, ...]:
    """The start of a command that runs a shell command line. The words that follow it stay text."""
    return "bash", "-c", f'exec {line} "$@"', "bash"


def python_module(*words: str, python: str | None = None) -> Program:
    """The program `python -m WORDS`. `python` is a shell command line, such as a container's; by default this one."""
    start = (sys.executable,) if python is None else through_shell(python)
    return Program((*start, "-P", "-u", "-m", *words))  # -P keeps the working directory from hiding modules
