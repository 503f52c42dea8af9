"""Asks `launcher.training.preflight` about configs."""

import os
import pickle
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from launcher.config.interpreter import search_path
from launcher.config.schema import Config
from launcher.config.section import Key
from launcher.config.tree import Tree
from launcher.errors import UserError

# Short-lived and nearly all imports, which are a third quicker without the garbage collector.
_PROGRAM = "import gc; gc.disable(); from launcher.training.preflight import main; main()"


@dataclass(frozen=True)
class Question:
    tree: Tree
    config: Config
    code: Path | None = None  # a snapshot to import from, in place of today's files
    is_new: bool = True
    resumes: Path | None = None  # a run whose training data must be the same as before
    old_params: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Answer:
    params: dict[str, Any]  # with defaults filled in and paths made absolute
    path_keys: set[Key]
    samples: int | None
    sources: list[Path]
    local_gpus: int


def ask(questions: Sequence[Question]) -> list[Answer]:
    command = [sys.executable, "-B", "-P", "-c", _PROGRAM]
    done = subprocess.run(
        command, input=pickle.dumps(questions), stdout=subprocess.PIPE, env=os.environ | search_path()
    )
    if done.returncode or not done.stdout:
        raise UserError(
            f"Python ended with code {done.returncode} while importing {questions[0].config.job}. "
            "Try importing it yourself."
        )
    result = pickle.loads(done.stdout)
    if isinstance(result, UserError):
        raise result
    return result
