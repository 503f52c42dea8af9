"""Checks what a job's `forward` has returned."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from launcher.core.lines import as_number
from launcher.errors import UserError
from launcher.job.job import Output


class Result(NamedTuple):
    output: Output
    loss: Tensor | None  # the sum of the losses; None if there are none, or if they are means over nothing
    weight: float

    @property
    def values(self) -> dict[str, Any]:
        """The means to log."""
        if not self.weight:
            return {}
        return {**self.output.losses, **self.output.metrics, **({} if self.loss is None else {"loss": self.loss})}


def read_output(output: Any, samples: int, is_filler: bool = False) -> Result:
    if not isinstance(output, Output):
        raise UserError(f"forward returned a {type(output).__name__}. Return Output(losses={{'name': loss}}).")
    if not isinstance(output.losses, Mapping):
        raise UserError("Output.losses must map names to losses. Write Output(losses={'name': loss}).")
    if is_filler:
        return Result(Output(output.losses), None, 0)
    weight = read_weight("Output.weight", output.weight, samples)
    return Result(output, _total(output.losses) if weight else None, weight)


def read_weight(name: str, given: Any, samples: int) -> float:
    weight = samples if given is None else as_number(name, given)
    if not 0 <= weight < math.inf:
        raise UserError(f"{name} is {weight}. Give the number of things that the losses are means over, or 0.")
    return weight


def _total(losses: Mapping[str, Any]) -> Tensor | None:
    total = None
    for name, loss in losses.items():
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            as_number(f"The loss {name!r}", loss)
            raise UserError(f"The loss {name!r} is a plain number. Return the tensor, without .item().")
        total = loss if total is None else total + loss
    return total
