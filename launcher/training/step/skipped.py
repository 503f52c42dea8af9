"""Counts the steps that were skipped for values that are not finite, and ends a run that has nothing else."""

import logging
from typing import Any

from launcher.errors import UserError
from launcher.session.world import World
from launcher.training.step.update import StepReport

log = logging.getLogger(__name__)


class SkippedSteps:
    def __init__(self, world: World, scaler: Any, limit: int) -> None:
        self._world, self._scaler, self._limit = world, scaler, limit
        self._in_a_row = self._count = 0

    def take_count(self) -> int:
        """Since the last call."""
        count, self._count = self._count, 0
        return count

    def note(self, report: StepReport) -> None:
        self._count += not report.is_finite
        if report.is_finite or self._is_finding_its_scale(report):
            self._in_a_row = 0
            return
        self._in_a_row += 1
        own = {name for output in report.outputs for name, loss in output.losses.items() if not loss.isfinite()}
        terms = sorted(set().union(*self._world.gather(own)))
        what = f"the loss {' and '.join(map(repr, terms))}" if terms else "a gradient"
        hint = " If it is a mean over no labels, give their number as Output(weight=...)." if terms else ""
        log.warning("Step %d was skipped: %s is not finite.%s", report.step, what, hint)
        if self._in_a_row >= self._limit:
            raise UserError(
                f"At step {report.step}, {what} has not been finite for {self._in_a_row} steps in a row. "
                "The weights were left alone. Check the data and the loss, or start again with a lower learning rate."
            )

    def _is_finding_its_scale(self, report: StepReport) -> bool:
        """fp16 overflows on purpose."""
        return bool(report.loss_is_finite and self._scaler and self._scaler.get_scale() > 1)
