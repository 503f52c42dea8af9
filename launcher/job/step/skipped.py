"""Counts the steps that were skipped for values that are not finite, and ends a run that has nothing else."""

import logging

from launcher.core.rank import Rank
from launcher.errors import UserError
from launcher.job.step.scalers import Scalers
from launcher.job.step.update import StepReport

log = logging.getLogger(__name__)


class SkippedSteps:
    def __init__(self, rank: Rank, scalers: Scalers, limit: int) -> None:
        self._rank, self._scalers, self._limit = rank, scalers, limit
        self._in_a_row = 0

    def note(self, report: StepReport) -> None:
        if not report.is_finite and self._rank.world.is_first:
            values = self._rank.lines.values
            values["train/skipped_steps"] = values.get("train/skipped_steps", 0) + 1
        if report.is_finite or (report.loss_is_finite and self._scalers.can_shrink()):
            self._in_a_row = 0
            return
        self._in_a_row += 1
        own = {name for output in report.outputs for name, loss in output.losses.items() if not loss.isfinite()}
        terms = sorted(set().union(*self._rank.world.gather(own)))
        what = f"the loss {' and '.join(map(repr, terms))}" if terms else "the gradients' norm"
        hint = " If it is a mean over no labels, give their number as Output(weight=...)." if terms else ""
        log.warning("Step %d was skipped: %s is not finite.%s", report.step, what, hint)
        if self._in_a_row >= self._limit:
            raise UserError(
                f"At step {report.step}, {what} has not been finite for {self._in_a_row} steps in a row. "
                "The weights were left alone. Check the data and the loss, or start again with a lower learning rate."
            )
