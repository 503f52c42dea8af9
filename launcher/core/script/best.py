"""Which of a script's checkpoints is the best, by checkpoint.best."""

from collections.abc import Callable, Mapping
from typing import Any

from launcher.config.schema import Checkpoint
from launcher.runs.directory import Run
from launcher.runs.metrics import finite
from launcher.runs.results import Goal, best_and_last


class Best:
    """Every rank notes that a result was logged. Only rank 0 judges it, and so knows the best step."""

    def __init__(self, settings: Checkpoint) -> None:
        self.goal = Goal(settings.best or "", settings.best_mode)
        self.step: int | None = None
        self._value: float | None = None
        self.has_result = False  # whether one waits to be judged
        self._result_step: int | None = None

    def note_logged(self, step: int | None = None) -> None:
        """`step` is given if the script has put the result on that step's line, and not on the next one."""
        self.has_result, self._result_step = True, step

    def judge(self, step: int, value: float | None, is_accumulating: bool, remark: Callable[[str], None]) -> bool:
        """Returns whether the value is the best so far, and its weights can still be saved."""
        if is_accumulating or self._result_step not in (None, step):
            remark(
                f"checkpoint.best passes over a {self.goal.name} that comes while gradients accumulate, "
                "since nothing can be saved then. Validate right after an update."
            )
            return False
        if is_best := self.goal.badness(finite(value)) < self.goal.badness(self._value):
            self.step, self._value = step, value
        return is_best

    def state_dict(self) -> dict[str, Any]:
        return {"goal": list(self.goal), "step": self.step, "value": self._value}

    def restore(self, saved: Mapping[str, Any], run: Run) -> None:
        """Takes the saved best step. If checkpoint.best has changed or that file is gone, it chooses anew."""
        best, steps = saved.get("best", {}), run.checkpoint_steps()
        if best.get("goal") == list(self.goal) and best["step"] in (None, *steps):
            self.step, self._value = best["step"], best["value"]
        elif result := best_and_last(run, self.goal, steps)[0]:
            self._value, self.step = result
