"""Gives a run the checkpoint of another, as for an evaluation or a branch."""

import shutil
from pathlib import Path

from launcher.runs.directory import Run
from launcher.runs.snapshot import link_or_copy


def adopt_checkpoint(run: Run, checkpoint: Path, step: int, with_best: bool) -> None:
    """Links or copies the checkpoint and its parts into `run`, since the old run may prune them at any time."""
    adopted = {checkpoint: run.checkpoint(step)}
    best = checkpoint.with_name(run.best_checkpoint.name).resolve()
    if with_best and best.is_file() and best.name < checkpoint.name:  # the names sort by step
        adopted[best] = run.checkpoints / best.name
    for source, target in adopted.items():
        link_or_copy(source, target)
        run.adoption_mark(target).touch()
    parts = checkpoint.with_name(run.checkpoint_parts.name)
    if parts.is_dir():
        shutil.copytree(parts, run.checkpoint_parts, copy_function=link_or_copy)
