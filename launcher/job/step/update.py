"""Applies a step's gradients, unless they are not finite or the step had no weight."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from launcher.core import torch_internals
from launcher.core.vote import Vote
from launcher.job.job import Output
from launcher.job.step.checking import GradientCheck
from launcher.job.step.gradients import Gradients
from launcher.job.step.group import Group
from launcher.job.step.numbers import as_tensor, on_host, vote_in
from launcher.job.world import runs_ahead


class StepReport(NamedTuple):
    """What all ranks know of a finished step."""

    step: int  # counted from 1
    vote: Vote
    is_finite: bool  # the loss and all gradients
    loss_is_finite: bool
    outputs: list[Output]  # this rank's own


class Updater:
    def __init__(self, groups: list[Group], check: GradientCheck, device: torch.device) -> None:
        self._groups, self._check = groups, check
        self.reports_late = runs_ahead(device) and all(group.can_skip_on_device for group in self._groups)
        self._waiting: tuple[int, Tensor, torch.cuda.Event, list[Output]] | None = None

    def update(self, step: int, gradients: Gradients) -> tuple[Tensor | bool, StepReport | None]:
        """Returns whether `step`, counted from 0, was skipped, and a report: with `reports_late`, the last step's."""
        if self.reports_late:
            return self._update_without_waiting(step, gradients)
        votes, weight, loss = on_host(gradients.sums)
        is_finite = not weight or self._check.prepare(weight, gradients.assumed_weight, loss)
        skip = not (weight and is_finite)
        for group in self._groups:
            if not skip:
                group.update(step)
            group.end_step(step)
        return skip, StepReport(step + 1, vote_in(votes), is_finite, math.isfinite(loss), gradients.outputs)

    def catch_up(self) -> StepReport | None:
        """The report that is still on its way, if there is one."""
        waiting, self._waiting = self._waiting, None
        if waiting is None:
            return None
        step, numbers, copied, outputs = waiting
        if not copied.query():
            copied.synchronize()
        votes, _, loss, is_bad = numbers.tolist()
        return StepReport(step + 1, vote_in(votes), is_bad == 0, math.isfinite(loss), outputs)

    def _update_without_waiting(self, step: int, gradients: Gradients) -> tuple[Tensor, StepReport | None]:
        """The host reads a step's few numbers one step late, so that the GPU's queue of work never runs dry."""
        sums = as_tensor(gradients.sums)
        is_bad = self._check.prepare_on_device(sums[1], gradients.assumed_weight, sums[2:])
        skip = (is_bad > 0) | (sums[1] == 0)
        for group in self._groups:
            torch_internals.skip_update_if(group.optimizer, skip.float())
            group.update(step)
            group.end_step(step)
        numbers = torch.cat((sums, is_bad.view(1))).to("cpu", non_blocking=True)
        copied = torch.cuda.Event()
        copied.record()
        report = self.catch_up()
        self._waiting = (step, numbers, copied, gradients.outputs)
        return skip, report
