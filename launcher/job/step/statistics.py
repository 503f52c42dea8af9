"""Takes a skipped step out of BatchNorm's running statistics, which a bad batch spoils."""

import torch
from torch import Tensor, nn

from launcher.core.torch_internals import copy_all


class RunningStatistics:
    def __init__(self, job: nn.Module) -> None:
        self._layers = [module for module in job.modules() if getattr(module, "track_running_stats", False)]
        self._before: list[tuple[list[Tensor], Tensor]] = []

    def remember(self) -> None:
        buffers = [each for layer in self._layers for each in layer.buffers(False) if not nn.parameter.is_lazy(each)]
        by_type = [[each for each in buffers if each.dtype is dtype] for dtype in {each.dtype for each in buffers}]
        self._before = [(group, _flat(group)) for group in by_type]

    def restore_if(self, condition: Tensor | bool) -> None:
        """A condition on the device is never read by the host."""
        if condition is False:
            return
        for group, before in self._before:
            kept = before if condition is True else torch.where(condition, before, _flat(group))
            parts = kept.split([buffer.numel() for buffer in group])
            copy_all(group, [part.view_as(buffer) for part, buffer in zip(parts, group, strict=True)])


def _flat(buffers: list[Tensor]) -> Tensor:
    return torch.cat([buffer.reshape(-1) for buffer in buffers])
