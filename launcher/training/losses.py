from collections.abc import Mapping
from typing import Any

from torch import Tensor

from launcher.errors import UserError
from launcher.training.job import Output
from launcher.training.tally import as_number


def total_loss(output: Any) -> Tensor | None:
    """The sum of what `forward` returned, checked. None if it has no losses, which validation allows."""
    if not isinstance(output, Output):
        raise UserError(f"forward returned a {type(output).__name__}. Return Output(losses={{'name': loss}}).")
    if not isinstance(output.losses, Mapping):
        raise UserError("Output.losses must map names to losses. Write Output(losses={'name': loss}).")
    total = None
    for name, loss in output.losses.items():
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            as_number(f"The loss {name!r}", loss)
            raise UserError(f"The loss {name!r} is a plain number. Return the tensor, without .item().")
        total = loss if total is None else total + loss
    return total
