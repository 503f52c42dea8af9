"""What `submit` sends to the process that checks a config against the job's code, and what comes back."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from launcher.config.schema import Config
from launcher.config.section import Key
from launcher.config.tree import Tree


@dataclass(frozen=True)
class PreflightRequest:
    tree: Tree
    config: Config
    code: Path | None = None  # a snapshot to import from, in place of today's files
    is_new: bool = True
    resumes: Path | None = None  # a run whose training data must be the same as before
    old: Config | None = None  # that run's last
    awaited: Path | None = None  # the run or sweep of --after, which may have yet to make the data or the weights


@dataclass(frozen=True)
class PreflightReply:
    params: dict[str, Any]  # with defaults filled in and paths made absolute
    path_keys: set[Key]
    samples: int | None
    sources: list[Path]
    local_gpus: int
    editable_modules: dict[str, str] = field(default_factory=dict)  # that the job could import later
    changeable_keys: set[Key] = field(default_factory=set)  # of params; one of a section stands for all within it
