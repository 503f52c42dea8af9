"""Which of a script's checkpoints is the best, by checkpoint.best."""

from collections.abc import Mapping
from typing import Any

from launcher.config.schema import Checkpoint
from launcher.runs.directory import Run
from launcher.runs.metrics import finite
from launcher.runs.results import Goal, best_and_last


class Best:
    """Only rank 0's is up to date."""

    def __init__(self, settings: Checkpoint) -> None:
        self.goal = Goal(settings.best or "", settings.best_mode)
        self.step: int | None = None
        self._value: float | None = None

    def note(self, step: int, value: float | None) -> bool:
        """Returns whether the value is the best so far."""
        if is_best := self.goal.badness(finite(value)) < self.goal.badness(self._value):
            self.step, self._value = step, value
        return is_best

    def state_dict(self) -> dict[str, Any]:
        return {"goal": list(self.goal), "step": self.step, "value": self._value}

    def restore(self, saved: Mapping[str, Any], run: Run) -> None:
        """After a change of checkpoint.best, or without the file, it chooses among the checkpoints that are left."""
        best, steps = saved.get("best", {}), run.checkpoint_steps()
        if best.get("goal") == list(self.goal) and best["step"] in (None, *steps):
            self.step, self._value = best["step"], best["value"]
        elif result := best_and_last(run, self.goal, steps)[0]:
            self._value, self.step = result
