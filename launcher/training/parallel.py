"""The job under DistributedDataParallel, with the ranks' votes carried by the gradients' all-reduce."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from launcher.errors import UserError
from launcher.training.job import Job, Output
from launcher.training.losses import total_loss

UNUSED_PARAMETERS_FIX = "On several ranks, that needs train.unused_parameters=true, or requires_grad=False on them."


class _Objective(nn.Module):
    def __init__(self, job: Job, forward: Callable[[Any], Output]) -> None:
        super().__init__()
        self.job = job
        self.ballot = nn.Parameter(torch.zeros(3))
        self.calls = [forward]  # in a list, so that a compiled module is not registered a second time
        self.output = Output()

    def forward(self, batch: Any, rehearsal: bool = False) -> tuple[Tensor | None, Tensor]:
        loss: Any
        if rehearsal:
            loss = sum(parameter.sum().real for parameter in self.job.parameters() if parameter.requires_grad)
        else:
            self.output = self.calls[0](batch)
            loss = total_loss(self.output)
        return loss, self.ballot.view(3)  # DDP would take a bare parameter for unused


class Parallel:
    def __init__(
        self, job: Job, forward: Callable[[Any], Output], device: torch.device, unused_parameters: bool
    ) -> None:
        self._objective = _Objective(job, forward).to(device)
        sparse = any(getattr(module, "sparse", False) is True for module in job.modules())
        searching = unused_parameters or sparse  # the rehearsal below would give dense gradients
        self._ddp = DistributedDataParallel(
            self._objective, find_unused_parameters=searching, gradient_as_bucket_view=True
        )
        if not searching:
            # DDP regroups the gradients after its first pass, which changes the order of additions and so the bits.
            # This pass is the same at every start, and touches neither data nor buffers.
            loss, ballot = self._ddp(None, rehearsal=True)
            (loss + ballot.sum()).backward()

    def no_sync(self) -> AbstractContextManager[None]:
        return self._ddp.no_sync()

    def forward(self, batch: Any) -> tuple[Output, Tensor | None]:
        loss, self._ballot = self._ddp(batch)
        return self._objective.output, loss

    def backward(self, loss: Tensor, numbers: Tensor) -> Tensor:
        """The step's last backward pass. Returns the mean over ranks of three `numbers`, at no extra collective."""
        self._objective.ballot.grad = None
        torch.autograd.backward((loss, self._ballot), (None, numbers))
        try:
            self._ddp._check_reducer_finalized()  # DDP itself would object only after the update
        except RuntimeError:
            names = unused_names(self._objective.job) or "some parameters"
            raise UserError(f"The loss did not depend on {names} in this step. {UNUSED_PARAMETERS_FIX}") from None
        assert self._objective.ballot.grad is not None
        return self._objective.ballot.grad


def unused_names(job: Job) -> str:
    names = [name for name, parameter in job.named_parameters() if parameter.requires_grad and parameter.grad is None]
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
