"""How the ranks share a step. This is the way of a rank that is alone; ddp.py and fsdp.py have those of several."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

from torch import Tensor

from launcher.job.data.feed import MicroBatch
from launcher.job.step.numbers import Numbers
from launcher.job.step.outputs import Result, read_output

AS_USUAL = nullcontext()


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
