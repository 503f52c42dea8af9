"""One run's use of another's checkpoint: as its own, for an evaluation or a branch, or by its path."""

import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

from launcher.config.placeholders import BEST, fill
from launcher.config.secrets import texts_in
from launcher.runs.directory import Run, is_run, runs_under
from launcher.runs.files import Record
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


def checkpoints_named_in(config: Record) -> set[Path]:
    """The step checkpoints that a config's settings or its command's words name, whether or not they exist yet."""
    command = config.get("command") or {}
    texts = [fill(text, command.get("values", {})) for _, text in texts_in(config) if "{" in text or "step-" in text]
    words = {word for text in texts for word in (text, text.partition("=")[2], *re.split(r"""[\s=,"']""", text))}
    folder = Path(command.get("folder", "/"))
    paths = {(folder / word).resolve() for word in words if re.search(r"checkpoints/step-\d+\.pt$", word)}
    return {each for path in paths for each in _in_any_run_that_may_be_best(path)}


def _in_any_run_that_may_be_best(checkpoint: Path) -> list[Path]:
    named = checkpoint.parents[1]
    if named.name != BEST:
        return [checkpoint]
    runs = [Run(named.parent)] if is_run(named.parent) else runs_under(named.parent)
    return [run.checkpoints / checkpoint.name for run in runs]


def register_as_reader(run: Run) -> None:
    """Leaves word with the runs whose checkpoints this one names, so that `clean` finds it wherever it is."""
    for checkpoint in checkpoints_named_in(run.config_values()):
        with suppress(OSError):  # it is not a run, or another's
            (Run(checkpoint.parents[1]).events / f"reader-{run.identity()}").write_bytes(bytes(run.path))


def readers_of(run: Run) -> list[Run]:
    return [Run(Path(os.fsdecode(path.read_bytes()))) for path in run.events.glob("reader-*")]
