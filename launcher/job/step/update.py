"""From a step's gradients to its update: they are unscaled, corrected for the real weight, checked and clipped."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from launcher.core import torch_internals
from launcher.core.lines import Tally
from launcher.core.torch_internals import is_sharded, own_part
from launcher.core.vote import Vote
from launcher.job.job import Output
from launcher.job.step.group import Group
from launcher.job.world import runs_ahead

Numbers = Tensor | list[float]

_STOP, _SAVE = 4.0, 1.0  # only rank 0 votes to save, so a sum tells the two apart

_ROUNDING = 1e-5  # of a sum that has been through an all-reduce


def vote_as_number(vote: Vote) -> float:
    return vote.stop * _STOP + vote.save * _SAVE


def vote_in(summed: float) -> Vote:
    return Vote(summed > _STOP - _SAVE, summed > _SAVE / 2)


def joined(votes: float, weight: float, loss: Tensor | float, device: torch.device) -> Numbers:
    if not isinstance(loss, Tensor):
        return [votes, weight, loss]
    return torch.cat((_sent_to(device, votes, weight), loss.float()))


def on_host(numbers: Numbers) -> list[float]:
    return numbers.tolist() if isinstance(numbers, Tensor) else numbers


def as_tensor(numbers: Numbers) -> Tensor:
    return numbers if isinstance(numbers, Tensor) else torch.tensor(numbers, dtype=torch.float32, device="cpu")


@lru_cache(16)
def _sent_to(device: torch.device, *numbers: float) -> Tensor:
    tensor = as_tensor(list(numbers))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


class GradientCheck:
    def __init__(
        self, groups: list[Group], clip: float | None, device: torch.device, scaler: Any, values: Tally, norm_name: str
    ) -> None:
        self._groups, self._clip, self._scaler, self._values, self._norm_name = groups, clip, scaler, values, norm_name
        self._one, self._is_bad = torch.ones((), device=device), torch.zeros((), device=device)

    def prepare(self, weight: float, assumed_weight: float, loss: float) -> bool:
        """Returns whether the loss, all gradients and the norm that clips them are finite. `weight` is not 0."""
        correction = self._one
        if not math.isclose(weight, assumed_weight, rel_tol=_ROUNDING):
            correction = self._correction(self._one * weight, assumed_weight)
        if (norm := self._correct_and_clip(correction, [])) is not None:
            self._values.add({self._norm_name: norm}, 1)
        if self._is_bad.item():
            self._is_bad.zero_()
            return False
        return math.isfinite(loss)

    def prepare_on_device(self, weight: Tensor, assumed_weight: float, loss: Tensor) -> Tensor:
        """As `prepare`, but the host reads nothing. Returns 1, on the device, for a step that is not finite."""
        self._is_bad.zero_()
        if (norm := self._correct_and_clip(self._correction(weight, assumed_weight), [loss.clone()])) is not None:
            self._values.add({self._norm_name: norm.where(weight > 0, math.nan)}, 1)
        return self._is_bad

    def _correct_and_clip(self, correction: Tensor, checked: list[Tensor]) -> Tensor | None:
        """Sets `_is_bad` unless the gradients and `checked` are finite. Returns their norm, if they are clipped."""
        present = [each for group in self._groups for one in group.parameters if (each := one.grad) is not None]
        if self._scaler and present:
            for group in self._groups:
                self._scaler.unscale_(group.optimizer)
            self._scaler.update()
        is_spread = bool(present) and is_sharded(present[0])
        for gradient in map(own_part, present) if is_spread else present:
            if gradient.dtype is torch.float32 and not gradient.is_sparse:
                checked.append(gradient)
            else:
                checked.append(_magnitude(gradient if correction is self._one else gradient.mul_(correction)))
        torch_internals.scale_and_check(checked, correction, self._is_bad)
        if is_spread:
            dist.all_reduce(self._is_bad, dist.ReduceOp.MAX)
        if not (self._clip and present):
            return None
        parameters = [parameter for group in self._groups for parameter in group.parameters]
        norm: Any = nn.utils.clip_grad_norm_(parameters, self._clip)
        norm = norm.full_tensor() if is_sharded(norm) else norm
        self._is_bad.masked_fill_(norm.isinf(), 1)  # squares have overflowed, and the clip has left only zeros
        return norm

    def _correction(self, weight: Tensor, assumed_weight: float) -> Tensor:
        """Turns the gradients into the mean over the step's real weight."""
        is_needed = (weight > 0) & ((weight - assumed_weight).abs() > _ROUNDING * weight)
        return torch.where(is_needed, assumed_weight / weight, self._one)


def _magnitude(gradient: Tensor) -> Tensor:
    """Stands in for a gradient that the check does not take, and is finite if that is."""
    values = torch_internals.stored_values(gradient) if gradient.is_sparse else gradient
    return values.abs().sum(dtype=torch.float64).float()


class Gradients(NamedTuple):
    """What a step's backward passes leave beside the gradients themselves."""

    sums: Numbers  # over all ranks
    assumed_weight: float  # the gradients are the weighted sum divided by this, as the real total came too late
    outputs: list[Output]  # this rank's, without their predictions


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
        self._skip = torch.zeros((), device=device)  # a new one in an optimizer would make each snapshot search that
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
        copied.synchronize()
        votes, _, loss, is_bad = numbers.tolist()
        return StepReport(step + 1, vote_in(votes), is_bad == 0, math.isfinite(loss), outputs)

    def _update_without_waiting(self, step: int, gradients: Gradients) -> tuple[Tensor, StepReport | None]:
        """The host reads a step's few numbers one step late, so that the GPU's queue of work never runs dry."""
        sums = as_tensor(gradients.sums)
        is_bad = self._check.prepare_on_device(sums[1], gradients.assumed_weight, sums[2:])
        skip = (is_bad > 0) | (sums[1] == 0)
        self._skip.copy_(skip)
        for group in self._groups:
            torch_internals.skip_update_if(group.optimizer, self._skip)
            group.update(step)
            group.end_step(step)
        numbers = torch.cat((sums, is_bad.view(1))).to("cpu", non_blocking=True)
        copied = torch.cuda.Event()
        copied.record()
        report = self.catch_up()
        self._waiting = (step, numbers, copied, gradients.outputs)
        return skip, report
