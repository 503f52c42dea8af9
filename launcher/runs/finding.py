"""Finds the runs that a user names: by path, by name under runs/, or as a sweep."""

import os
from collections.abc import Sequence
from pathlib import Path

from launcher.errors import UserError, suggestion
from launcher.runs.directory import SWEEP_FILE, Run, is_run, is_sweep, read_versioned, runs_under

RUNS = Path("runs")


def locate(name: str | Path) -> Path:
    """The folder of a run or a sweep."""
    for path in (Path(os.path.expanduser(name)), RUNS / name):
        if Run(path).exists() or (path / SWEEP_FILE).is_file():
            return path.resolve()
    known = [path.name for path in RUNS.glob("*")]
    hint = suggestion(Path(name).name, known) if known else "Give the path of a run directory."
    raise UserError(f"There is no run {str(name)!r} here or under {RUNS}/. {hint}")


def find_run(name: str | Path) -> Run:
    """The named run. A sweep is refused."""
    path = locate(name)
    if is_sweep(path):
        raise UserError(f"{name} is a sweep. Name one of its runs, such as {find_runs(path)[0].path}.")
    return find_runs(path)[0]


def find_runs(name: str | Path) -> list[Run]:
    """The named run, or all the runs of the named sweep."""
    path = locate(name)
    if is_sweep(path):
        return [Run(path / member) for member in read_versioned(path / SWEEP_FILE)["runs"]]
    read_versioned(Run(path).first_config)
    return [Run(path)]


def gather_runs(names: Sequence[str | Path]) -> list[Run]:
    """Each run of the named runs, sweeps and folders, once. Other files that `SWEEP/*` gives are skipped."""
    runs: list[Run] = []
    for name in names:
        path = Path(os.path.expanduser(name)).resolve()
        if not is_run(path) and (within := runs_under(path)):
            runs += within
        elif is_run(path) or not (path.exists() and (path.parent / SWEEP_FILE).exists()):
            runs += [run for run in find_runs(name) if run.path.exists()]
    if not runs:
        raise UserError(f"There are no runs in {', '.join(map(str, names))}. Name a run or a sweep.")
    return list(dict.fromkeys(runs))
