"""What a supervisor runs on each rank."""

from __future__ import annotations

import json
import sys
from typing import TYPE_CHECKING

import msgspec

if TYPE_CHECKING:
    from launcher.config.schema import Config


class Program(msgspec.Struct, frozen=True):
    """A command that speaks the protocol: it tells its keeper when it listens, reports progress and records its end."""

    command: tuple[str, ...]

    def as_argument(self) -> str:
        return json.dumps(msgspec.to_builtins(self))

    @classmethod
    def from_argument(cls, text: str) -> Program:
        return msgspec.convert(json.loads(text), cls)


def program_of(config: Config) -> Program:
    """The program that trains or evaluates a run."""
    return python_module("launcher.training", python=None if config.resources.local else config.slurm.python)


def python_module(*words: str, python: str | None = None) -> Program:
    """`python` is a shell command line, such as a container's. By default it is this Python."""
    start = (sys.executable,) if python is None else ("bash", "-c", f'exec {python} "$@"', "bash")
    return Program((*start, "-P", "-u", "-m", *words))  # -P keeps the working directory from hiding modules
