"""Watches the optimizers, so that no checkpoint falls in the middle of a gradient accumulation."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

MAX_ACCUMULATION_STEPS = 1024  # past this, the updates are taken to be out of sight, as in a CUDA graph


class Updates:
    def __init__(self, optimizers: Iterable[Optimizer]) -> None:
        self._optimizers = list(optimizers)
        self.has_updated_in_this_step = False
        self._steps_without_update = self._steps_with_update = 0

    def watching(self) -> AbstractContextManager[Any]:
        return register_optimizer_step_post_hook(self._note)  # on all optimizers, so on wrapped ones too

    def end_step(self) -> bool:
        """Returns whether this step has made the first update."""
        if not self.has_updated_in_this_step:
            self._steps_without_update += 1
            return False
        self.has_updated_in_this_step, self._steps_without_update = False, 0
        self._steps_with_update += 1
        return self._steps_with_update == 1

    def is_accumulating(self) -> bool:
        """Whether the last step has left gradients that are still to be used. A checkpoint would lose them."""
        if not 0 < self._steps_without_update < MAX_ACCUMULATION_STEPS:
            return False
        groups = (group for optimizer in self._optimizers for group in optimizer.param_groups)
        gradients = (parameter.grad for group in groups for parameter in group["params"])
        return any(gradient is not None and (gradient.is_sparse or gradient.any()) for gradient in gradients)

    def _note(self, optimizer: Optimizer, arguments: Any, keywords: Any) -> None:
        self.has_updated_in_this_step = True
