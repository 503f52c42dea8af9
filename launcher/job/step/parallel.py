"""How the ranks share a step: alone or under FSDP2. ddp.py has the third way."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from launcher.core.torch_internals import is_sharded
from launcher.core.world import World
from launcher.errors import UserError
from launcher.job.data.feed import MicroBatch
from launcher.job.job import Job
from launcher.job.step.outputs import Result, read_output
from launcher.job.step.update import Numbers, as_tensor
from launcher.job.world import copy_from_first

AS_USUAL = nullcontext()

# Newer versions of torch have renamed two of these, and pass on the calls of their old names.
_ALL_GATHER = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_REDUCE_SCATTER = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
_GATHERS = {dist.all_gather: "tensor", _ALL_GATHER: "input_tensor"}
_COLLECTIVES = {*_GATHERS, dist.all_reduce, dist.broadcast, _REDUCE_SCATTER, dist.all_to_all_single}


class Parallel(Protocol):
    def start_step(self, first: MicroBatch) -> None: ...

    def accumulating(self, micro_batch: MicroBatch) -> AbstractContextManager[Any]:
        """Goes around the forward and backward pass."""

    def forward(self, micro_batch: MicroBatch) -> Result: ...

    def backward(self, loss: Tensor | None) -> None:
        """Of a micro-batch that is not the step's last. `loss` is None if that has no weight."""

    def last_backward(self, loss: Tensor | None, numbers: Numbers) -> Numbers:
        """Leaves the ranks' mean gradients in the parameters. Returns the sums of their `numbers`."""

    def follow_job(self, has_gradients: bool) -> None:
        """Called when the job's trainable parameters have changed, between steps or in a step's forward pass."""

    def close(self) -> None: ...


class OneRank:
    def __init__(self, forward: Callable[[Any], Any]) -> None:
        self._forward = forward

    def start_step(self, first: MicroBatch) -> None:
        pass

    def accumulating(self, micro_batch: MicroBatch) -> AbstractContextManager[Any]:
        return AS_USUAL

    def forward(self, micro_batch: MicroBatch) -> Result:
        return read_output(self._forward(micro_batch.batch), len(micro_batch.samples), micro_batch.is_filler)

    def backward(self, loss: Tensor | None) -> None:
        if loss is not None:
            loss.backward()

    def last_backward(self, loss: Tensor | None, numbers: Numbers) -> Numbers:
        self.backward(loss)
        return numbers

    def follow_job(self, has_gradients: bool) -> None:
        pass

    def close(self) -> None:
        pass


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


class UnevenShardsGuard(TorchFunctionMode):
    """It slows every torch call, so it goes around the first forward passes only."""

    def __init__(self, world: World, passes_differ: bool) -> None:
        """With `passes_differ`, some ranks call `forward` more often than others."""
        super().__init__()
        self._world, self._passes_differ = world, passes_differ

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _COLLECTIVES and kwargs.get("group") in (None, dist.group.WORLD):
            if self._passes_differ:
                raise _uneven(func, "the ranks have different numbers of batches")
            if func in _GATHERS:
                own = args[1] if len(args) > 1 else kwargs[_GATHERS[func]]
                if len(set(self._world.gather(own.shape))) > 1:
                    raise _uneven(func, "the ranks' tensors differ in size")
        return func(*args, **kwargs)


def _uneven(collective: Callable[..., Any], problem: str) -> UserError:
    return UserError(
        f"forward calls {collective.__name__}, but {problem}. Set train.even_shards=true, "
        "with a train.batch_size that the number of ranks divides."
    )
