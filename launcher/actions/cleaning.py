"""Finds and removes the checkpoints that a finished run no longer needs."""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from launcher.errors import UserError
from launcher.runs.adoption import checkpoints_named_in, readers_of
from launcher.runs.directory import Run, is_sweep, runs_under
from launcher.runs.finding import RUNS
from launcher.runs.history import read_history
from launcher.slurm.status import status_of, statuses
from launcher.supervisor.states import recorded_state
from launcher.supervisor.status import Status


@dataclass
class Cleaning:
    status: Status
    remove: list[Path] = field(default_factory=list)  # checkpoints before their parts
    keep: list[Path] = field(default_factory=list)
    why_not: str | None = None  # if the run is left alone


def plan_cleaning(runs: Sequence[Run]) -> list[Cleaning]:
    wanted = {path for other in _possible_readers(runs) for path in _paths_still_needed(other)}
    return [_plan(status, wanted) for status in statuses(runs)]


def _possible_readers(runs: Sequence[Run]) -> set[Run]:
    """The runs beside these and their sweeps, under runs/, and wherever one has said that it reads them."""
    folders = {RUNS, *(run.path.parent for run in runs)}
    folders |= {folder.parent for folder in folders if is_sweep(folder)}
    return {run for folder in folders for run in runs_under(folder)} | {
        each for run in runs for each in readers_of(run)
    }


def _paths_still_needed(run: Run) -> set[Path]:
    with suppress(UserError):  # a neighbour that cannot be read is not ours to judge
        state, _ = recorded_state(read_history(run)) or (None, None)
        if state != "completed":
            config = run.config_values()
            if run.checkpoint_steps():
                config.pop("train", None)  # it has no more use for train.init_from
            return checkpoints_named_in(config)
    return set()


def clean(cleaning: Cleaning) -> bool:
    """Returns False, and removes nothing, if the run has been resumed since the plan was made."""
    run = cleaning.status.run
    now, steps = status_of(run), run.checkpoint_steps()
    if now.is_live or now.history != cleaning.status.history:
        return False
    for path in cleaning.remove:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
    for step in steps:
        if not run.checkpoint(step).exists():
            run.recovery_mark(step).unlink(missing_ok=True)
    return True


def _plan(status: Status, wanted: set[Path]) -> Cleaning:
    run = status.run
    if status.is_live:
        return Cleaning(status, why_not=f"it is {status.state}")
    if status.job_id and not recorded_state(status.history) and not shutil.which("squeue"):
        return Cleaning(status, why_not="there is no SLURM here to say whether its job has ended")
    if run.config_values().get("command") and not status.latest:
        return Cleaning(status, why_not="its command keeps its own checkpoints")
    if _is_clean(run):  # which spares verifying its last checkpoint
        return Cleaning(status)
    try:
        return _plan_checkpoints(status, wanted)
    except UserError as error:
        return Cleaning(status, why_not=str(error).removesuffix("."))


def _is_clean(run: Run) -> bool:
    last = [run.checkpoint(step) for step in run.checkpoint_steps()[-1:]]
    needed = {path.resolve() for path in (*last, run.best_checkpoint)}
    return not (run.path / "evals").exists() and all(path.resolve() in needed for path in run.checkpoints.glob("*"))


def _plan_checkpoints(status: Status, wanted: set[Path]) -> Cleaning:
    from launcher.core import checkpoints  # imports torch

    run = status.run
    # The newest may be damaged, and then the one before it is what a resume needs.
    last, damaged = checkpoints.newest_whole(run)
    if last is None:
        return Cleaning(status)
    # A script's own files may lie beside ours, and have names like them.
    steps = [path for step in run.checkpoint_steps() if (path := run.checkpoint(step)).exists()]
    linked = {path.resolve() for path in run.checkpoints.iterdir() if path.is_symlink()}
    saved = checkpoints.load(last, mapped=True)  # it names the best too, which counts if a copy has lost the link
    best_step = saved["best"]["step"]
    needed = {last, *damaged, run.checkpoint(best_step) if best_step else last}
    keep = [path for path in steps if path in needed or path.resolve() in linked | wanted]
    remove = [path for path in steps if path not in keep]
    remove += sorted([*run.checkpoints.glob("step-*.damaged"), *run.checkpoints.glob(".*.partial")])
    return Cleaning(status, [*remove, *_copies_in_evaluations(run, keep), *_unused_parts(run, remove)], keep)


def _copies_in_evaluations(run: Run, keep: list[Path]) -> list[Path]:
    """Each holds a second name of its checkpoint, which would keep that on the disk."""
    names = {path.name for path in keep}
    return [
        path
        for status in statuses(runs_under(run.path / "evals"))
        if status.state == "completed" and not any((status.run.checkpoints / name).exists() for name in names)
        for path in sorted(status.run.checkpoints.glob("*"), reverse=True)
    ]


def _unused_parts(run: Run, remove: list[Path]) -> list[Path]:
    from launcher.core.checkpoints import other_parts, parts_of

    if not run.checkpoint_parts.is_dir():
        return []
    left = [path for path in run.checkpoints.glob("*.pt") if path not in remove]  # with copies under other names
    try:
        return other_parts(run.checkpoint_parts, [name for path in left for name in parts_of(path)])
    except Exception:  # damage can trip torch's reader in any way; while a file cannot be read, all parts stay
        return []
