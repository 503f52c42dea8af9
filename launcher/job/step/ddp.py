"""The job under DistributedDataParallel. The gradients' all-reduce also sums the ranks' votes, weights and losses."""

import gc
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from launcher.config.schema import Train
from launcher.core.digest import digest
from launcher.core.torch_internals import constant_tables, has_reduced_all, keep_from_ddp
from launcher.core.world import World
from launcher.errors import UserError, listed
from launcher.job.data.feed import MicroBatch
from launcher.job.job import Job
from launcher.job.model.parameters import JobParameters
from launcher.job.seeding import Use, mix, seed_all
from launcher.job.step.outputs import Result, read_output
from launcher.job.step.parallel import AS_USUAL
from launcher.job.step.precision import autocast
from launcher.job.step.update import Numbers, as_tensor

UNUSED_PARAMETERS_FIX = "On several ranks, that needs train.unused_parameters=true, or requires_grad=False on them."


class _Objective(nn.Module):
    """What DDP wraps: the job, and a parameter whose gradient carries the three numbers."""

    def __init__(self, job: Job, device: torch.device) -> None:
        super().__init__()
        self.job = job
        self.numbers = nn.Parameter(torch.zeros(3, device=device))

    def forward(self, compute_loss: Callable[[], Tensor | None]) -> tuple[Tensor | None, Tensor]:
        return compute_loss(), self.numbers.view(3)  # DDP would take a bare parameter for unused


class DataParallel:
    """DDP knows only the parameters that were trainable when it was made, so it is made anew when those change."""

    def __init__(
        self, job: Job, forward: Callable[[Any], Any], parameters: JobParameters, train: Train, world: World
    ) -> None:
        self._job, self._forward, self._parameters, self._train, self._world = job, forward, parameters, train, world
        self._objective = _Objective(job, world.device)
        self._ddp: Any = None
        self._shared: set[nn.Parameter] = set()
        self._is_current = False
        if not self._has_lazy_modules():
            self._wrap()

    def start_step(self, first: MicroBatch) -> None:
        if self._is_current:
            return
        if self._has_lazy_modules():
            self._materialise(first)
        self._wrap()

    def accumulating(self, micro_batch: MicroBatch) -> AbstractContextManager[Any]:
        return AS_USUAL if micro_batch.is_last else self._ddp.no_sync()

    def forward(self, micro_batch: MicroBatch) -> Result:
        results = []

        def compute_loss() -> Tensor | None:
            results.append(
                read_output(self._forward(micro_batch.batch), len(micro_batch.samples), micro_batch.is_filler)
            )
            return results[0].loss

        loss, self._numbers = self._ddp(compute_loss)
        return results[0]._replace(loss=loss)

    def backward(self, loss: Tensor | None) -> None:
        if loss is not None:
            with _naming_reentrant_checkpoints():
                loss.backward()

    def last_backward(self, loss: Tensor | None, numbers: Numbers) -> Numbers:
        if loss is None and not self._finds_unused:
            loss = 0 * _sum_of(self._shared)  # the other ranks wait for this one's gradients
        self._objective.numbers.grad = None
        with _naming_reentrant_checkpoints():
            if loss is None:
                self._numbers.backward(as_tensor(numbers))
            else:
                torch.autograd.backward((loss, self._numbers), (None, as_tensor(numbers)))
        if not has_reduced_all(self._ddp):
            names = unused_names(self._job) or "some parameters"
            raise UserError(f"The loss did not depend on {names} in this step. {UNUSED_PARAMETERS_FIX}")
        means, ranks = self._objective.numbers.grad, self._world.size
        assert means is not None
        return means * ranks if isinstance(numbers, Tensor) else [mean * ranks for mean in means.tolist()]

    def follow_job(self, has_gradients: bool) -> None:
        if has_gradients:
            self._share_newcomers()
        self._is_current = self._ddp is not None and self._to_share() == self._shared

    def close(self) -> None:
        """DDP holds the process group, and takes its hooks off the parameters only when it is freed."""
        self._ddp = self._numbers = None
        gc.collect()

    def _to_share(self) -> set[nn.Parameter]:
        sparse = any(getattr(module, "sparse", False) is True for module in self._job.modules())
        self._finds_unused = self._train.unused_parameters or sparse  # the rehearsal would give dense gradients
        # Where DDP looks for unused parameters, one that has been frozen is merely unused.
        kept = self._parameters.trainable_at_start if self._finds_unused else set()
        return {parameter for parameter in self._job.parameters() if parameter.requires_grad or parameter in kept}

    def _wrap(self) -> None:
        if self._ddp is not None:
            self.close()
        self._shared, self._is_current = self._to_share(), True
        frozen = [parameter.requires_grad_() for parameter in self._shared if not parameter.requires_grad]
        keep_from_ddp(self._objective, constant_tables(self._objective))
        self._ddp = DistributedDataParallel(
            self._objective, find_unused_parameters=self._finds_unused, gradient_as_bucket_view=True
        )
        for parameter in frozen:
            parameter.requires_grad_(False)
        if not self._finds_unused:
            self._rehearse()

    def _rehearse(self) -> None:
        """DDP regroups the gradients after its first pass, which changes the order of additions and so the bits.

        This pass is the same at every start, and touches neither data nor buffers.
        """
        loss, numbers = self._ddp(lambda: _sum_of(each for each in self._job.parameters() if each.requires_grad))
        (loss + numbers.sum()).backward()
        self._job.zero_grad()

    def _has_lazy_modules(self) -> bool:
        return any(map(nn.parameter.is_lazy, (*self._job.parameters(), *self._job.buffers())))

    def _materialise(self, first: MicroBatch) -> None:
        """Lazy modules learn their sizes from a batch. They draw the values that they would on one rank."""
        modes = {module: module.training for module in self._job.modules()}
        for module in modes:
            module.training = module is self._job  # so that running statistics stay as they are
        seed_all(mix(self._train.seed, Use.FORWARD, self._job.progress.step, 0), self._world.device)
        with torch.no_grad(), autocast(self._train, self._world.device):
            self._job(first.batch)
        for module, mode in modes.items():
            module.training = mode

    def _share_newcomers(self) -> None:
        """Averages the gradients of what `forward` has unfrozen or made, of which DDP knows nothing yet."""
        for name, parameter in self._job.named_parameters():
            if parameter in self._shared or not parameter.requires_grad:
                continue
            values, used = zip(*self._world.gather((digest(parameter), parameter.grad is not None)), strict=True)
            if len(set(values)) > 1:
                raise UserError(
                    f"forward has made {name}, with other values on each rank. Make it in __init__ or before_step(), "
                    "or use one of torch's lazy modules."
                )
            if any(used):
                parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                dist.all_reduce(parameter.grad)
                parameter.grad /= self._world.size


def unused_names(job: Job) -> str:
    return listed([name for name, each in job.named_parameters() if each.requires_grad and each.grad is None])


def _sum_of(parameters: Iterable[nn.Parameter]) -> Tensor:
    return sum((parameter.sum().real for parameter in parameters), torch.zeros((), requires_grad=True))


@contextmanager
def _naming_reentrant_checkpoints() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "ready only once" not in str(error):
            raise
        raise UserError(
            "A parameter got its gradient twice in one backward pass, which several ranks cannot share. Reentrant "
            "activation checkpointing does that: pass use_reentrant=False to checkpoint(), or for a Hugging Face "
            "model, gradient_checkpointing_kwargs={'use_reentrant': False}."
        ) from None
