"""Which checkpoint is the best, by checkpoint.best."""

from collections.abc import Mapping
from typing import Any

from launcher.config.schema import Checkpoint
from launcher.core.attempt import RankAttempt
from launcher.core.world import World
from launcher.runs.metrics import finite
from launcher.runs.results import Goal, best_and_last


class Best:
    def __init__(self, settings: Checkpoint, attempt: RankAttempt, world: World) -> None:
        self.goal, self._world = Goal(settings.best or "", settings.best_mode), world
        self._run, self._steps_before = attempt.run, attempt.steps_before
        self.step: int | None = None
        self._value: float | None = None

    def judge(self, step: int, value: float | None) -> bool:
        """Returns whether the value is the best so far."""
        if is_best := self.goal.badness(finite(value)) < self.goal.badness(self._value):
            self.step, self._value = step, value
        return is_best

    def state_dict(self) -> dict[str, Any]:
        return {"goal": [*self.goal], "step": self.step, "value": self._value}

    def restore(self, saved: Mapping[str, Any], step: int) -> None:
        """If checkpoint.best has changed or that file is gone, it chooses among the checkpoints up to `step`."""

        def choose() -> tuple[float | None, int | None]:
            steps = [each for each in self._run.checkpoint_steps() if each <= step]
            if saved["goal"] == [*self.goal] and saved["step"] in (None, *steps):
                return saved["value"], saved["step"]
            best, _ = best_and_last(self._run, self.goal, [self._steps_before + each for each in steps])
            return (best.value, int(best.step or 0) - self._steps_before) if best else (None, None)

        if self.goal.name:
            self._value, self.step = self._world.from_first(choose)
