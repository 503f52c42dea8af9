"""Makes gradients ready for an update: unscaled, corrected for the real weight, checked and clipped."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from launcher.core import torch_internals
from launcher.core.lines import Tally
from launcher.core.torch_internals import is_sharded, own_part
from launcher.job.step.group import Group

_ROUNDING = 1e-5  # of a sum that has been through an all-reduce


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
        parameters = [parameter for group in self._groups for parameter in group.parameters]
        present = [gradient for parameter in parameters if (gradient := parameter.grad) is not None]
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
