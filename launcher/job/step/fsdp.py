"""The job under FSDP2. Each forward and backward pass is a collective, so all ranks make the same number."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from launcher.core.torch_internals import is_sharded
from launcher.core.world import World
from launcher.errors import UserError
from launcher.job.data.feed import MicroBatch
from launcher.job.job import Job
from launcher.job.step.numbers import Numbers, as_tensor
from launcher.job.step.outputs import Result, read_output
from launcher.job.step.parallel import AS_USUAL
from launcher.job.world import copy_from_first


class FullySharded:
    """Gradients are reduced after every micro-batch, since keeping them whole would cost the memory that is saved."""

    def __init__(self, job: Job, forward: Callable[[Any], Any], world: World) -> None:
        self._job, self._forward, self._world = job, forward, world
        self._weightless_loss: Tensor | None = None
        self._hooked: set[nn.Parameter] = set()
        for module in job.modules():
            if hasattr(module, "unshard"):
                module.register_forward_pre_hook(self._hook_gathered_parameters)

    def start_step(self, first: MicroBatch) -> None:
        copy_from_first(self._world, self._job.buffers())  # as DDP does

    def accumulating(self, micro_batch: MicroBatch) -> AbstractContextManager[Any]:
        return AS_USUAL

    def forward(self, micro_batch: MicroBatch) -> Result:
        result = read_output(self._forward(micro_batch.batch), len(micro_batch.samples), micro_batch.is_filler)
        self._weightless_loss = None if result.weight else sum(result.output.losses.values(), torch.zeros(()))
        return result

    def backward(self, loss: Tensor | None) -> None:
        loss = self._weightless_loss if loss is None else loss
        if loss is None or not loss.requires_grad:
            raise UserError("Under FSDP, forward must run the model and return its loss even where the weight is 0.")
        loss.backward()

    def last_backward(self, loss: Tensor | None, numbers: Numbers) -> Numbers:
        self.backward(loss)
        dist.all_reduce(sums := as_tensor(numbers))
        return sums

    def follow_job(self, has_gradients: bool) -> None:
        raise UserError(
            "The job has frozen, unfrozen or made parameters, which FSDP cannot follow. Do that in __init__, "
            "or use train.parallel=ddp."
        )

    def close(self) -> None:
        pass

    def _hook_gathered_parameters(self, module: nn.Module, arguments: Any) -> None:
        """A pass without weight must still run, and its gradients, which may be NaN, must not count."""
        for parameter in module.parameters():
            if parameter.requires_grad and not is_sharded(parameter) and parameter not in self._hooked:
                self._hooked.add(parameter)
                parameter.register_hook(self._zero_if_weightless)

    def _zero_if_weightless(self, gradient: Tensor) -> Tensor:
        return gradient if self._weightless_loss is None else torch.zeros_like(gradient)
