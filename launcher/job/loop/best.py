"""Which checkpoint is the best, by checkpoint.best."""

import math
from collections.abc import Mapping
from typing import Any

from launcher.config.schema import Checkpoint
from launcher.job.loop.state import LoopState
from launcher.runs.directory import Run
from launcher.runs.metrics import read_metrics
from launcher.runs.results import Goal


def note_results(state: LoopState, step: int, results: Mapping[str, Any], settings: Checkpoint) -> None:
    goal = Goal(settings.best or "", settings.best_mode)
    value = results.get(goal.name)
    if value is not None and math.isfinite(value) and goal.badness(value) < goal.badness(state.best_value):
        state.best_step, state.best_value = step, value


def is_outdated(saved: Mapping[str, Any], settings: Checkpoint, run: Run) -> bool:
    """Whether a checkpoint's best step was chosen by another result, or has no file in this run."""
    before, step = saved["config"]["checkpoint"], saved["loop"]["best_step"]
    if (before["best"], before["best_mode"]) != (settings.best, settings.best_mode):
        return True
    return step is not None and not run.checkpoint(step).exists()


def choose_again(state: LoopState, settings: Checkpoint, run: Run) -> None:
    """Among the checkpoints that the run still has."""
    kept = {step for step in run.checkpoint_steps() if step <= state.step}
    state.best_step = state.best_value = None
    for record in read_metrics(run, settings.best):
        if record["step"] in kept:
            note_results(state, record["step"], record, settings)
