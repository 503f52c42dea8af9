"""Applies a step's gradients, unless they are not finite or the step had no weight."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from launcher.config.schema import Train
from launcher.session.vote import Vote
from launcher.training import torch_internals
from launcher.training.job import Output
from launcher.training.step.gradients import Gradients, vote_in
from launcher.training.step.optimizers import Optimizers
from launcher.training.tally import Tally

_ROUNDING = 1e-5  # of a sum that has been through an all-reduce


class StepReport(NamedTuple):
    """What all ranks know of a finished step."""

    step: int  # counted from 1
    vote: Vote
    is_finite: bool  # the loss and all gradients
    loss_is_finite: bool
    outputs: list[Output]  # this rank's own


class Updater:
    def __init__(self, optimizers: Optimizers, train: Train, device: torch.device, scaler: Any, values: Tally) -> None:
        self._optimizers, self._clip, self._scaler, self._values = optimizers, train.clip_grad_norm, scaler, values
        self._groups = list(optimizers.groups.values())
        self._one, self._is_bad = torch.ones((), device=device), torch.zeros((), device=device)
        self.reports_late = runs_ahead(device) and all(group.can_skip_on_device for group in self._groups)
        self._waiting: tuple[int, Tensor, torch.cuda.Event, list[Output]] | None = None

    def update(self, step: int, gradients: Gradients) -> tuple[Tensor | bool, StepReport | None]:
        """Returns whether `step`, counted from 0, was skipped, and a report: with `reports_late`, the last step's."""
        if self.reports_late:
            return self._update_without_waiting(step, gradients)
        votes, weight, loss = gradients.sums.tolist()
        is_as_assumed = math.isclose(weight, gradients.assumed_weight, rel_tol=_ROUNDING)
        is_finite = True
        if weight:
            self._prepare(gradients, self._one if is_as_assumed else self._correction(gradients))
            is_finite = self._is_bad.item() == 0
        skip = not (weight and is_finite)
        for group in self._groups:
            group.update(step, skip)
        return skip, StepReport(step + 1, vote_in(votes), is_finite, math.isfinite(loss), gradients.outputs)

    def catch_up(self) -> StepReport | None:
        """The report that is still on its way, if there is one."""
        waiting, self._waiting = self._waiting, None
        if waiting is None:
            return None
        step, numbers, copied, outputs = waiting
        copied.synchronize()
        votes, _, loss, is_bad = numbers.tolist()
        return StepReport(step + 1, vote_in(votes), is_bad == 0, math.isfinite(loss), outputs)

    def _update_without_waiting(self, step: int, gradients: Gradients) -> tuple[Tensor, StepReport | None]:
        """The host reads a step's few numbers one step late, so that the GPU's queue of work never runs dry."""
        self._prepare(gradients, self._correction(gradients))
        skip = (self._is_bad > 0) | (gradients.sums[1] == 0)
        for group in self._groups:
            torch_internals.skip_update_if(group.optimizer, skip.float())
            group.update(step, skip=False)
        numbers = torch.cat((gradients.sums, self._is_bad.view(1))).to("cpu", non_blocking=True)
        copied = torch.cuda.Event()
        copied.record()
        report = self.catch_up()
        self._waiting = (step, numbers, copied, gradients.outputs)
        return skip, report

    def _correction(self, gradients: Gradients) -> Tensor:
        """Turns the gradients into the mean over the step's real weight."""
        weight = gradients.sums[1]
        is_needed = (weight > 0) & ((weight - gradients.assumed_weight).abs() > _ROUNDING * weight)
        return torch.where(is_needed, gradients.assumed_weight / weight, self._one)

    def _prepare(self, gradients: Gradients, correction: Tensor) -> None:
        """Unscales, corrects and clips the gradients, and sets `_is_bad` unless they and the loss are all finite."""
        parameters = self._optimizers.parameters
        present = [gradient for parameter in parameters if (gradient := parameter.grad) is not None]
        if self._scaler and present:
            for group in self._groups:
                self._scaler.unscale_(group.optimizer)
            self._scaler.update()
        checked = [gradients.sums[2:].clone()]
        for gradient in present:
            if gradient.dtype is torch.float32 and not gradient.is_sparse:
                checked.append(gradient)
            else:
                checked.append(_magnitude(gradient if correction is self._one else gradient.mul_(correction)))
        torch_internals.scale_and_check(checked, correction, self._is_bad.zero_())
        if self._clip and present:
            norm = nn.utils.clip_grad_norm_(parameters, self._clip)
            self._values.add({"grad_norm": norm.where(gradients.sums[1] > 0, math.nan)}, 1)


def runs_ahead(device: torch.device) -> bool:
    return device.type == "cuda"


def _magnitude(gradient: Tensor) -> Tensor:
    """Stands in for a gradient that the check does not take, and is finite if that is."""
    values = torch_internals.stored_values(gradient) if gradient.is_sparse else gradient
    return values.abs().sum(dtype=torch.float64).float()
