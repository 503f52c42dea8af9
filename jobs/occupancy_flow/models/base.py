"""What the job asks of a model."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from pydantic import field_validator
from torch import Tensor, nn

from jobs.occupancy_flow.added import added
from jobs.occupancy_flow.batch import ARGUMENTS
from jobs.occupancy_flow.task import TaskConfig
from launcher import Job, UserError


class Model(nn.Module):
    """Predicts occupancy and flow. docs/occupancy-flow.md describes the tensors.

    `forward` asks for its inputs by the names of its arguments. It returns logits (observed, occluded) and flow
    (dx, dy, in cells), both [B, K, H, W, 2]. A third item, if there is one, goes to `auxiliary_loss`.
    """

    class Params(Job.Params):
        """The config's `params.model`."""

        name: str | Path = added("strajnet")

        @field_validator("name")
        @classmethod
        def _file_as_path(cls, name: str | Path) -> str | Path:
            """The launcher makes a `Path` absolute, from the config file in which it is written."""
            return Path(name) if ".py:" in str(name) else str(name)

    grid_multiple: ClassVar[int] = 1  # The grid's sides must be multiples of this.
    params: Any

    def __init__(self, params: Any, task: TaskConfig) -> None:
        super().__init__()
        self.params, self.task = params, task

    def auxiliary_loss(self, extra: Any, truth: Mapping[str, Tensor]) -> Tensor:
        """[B, K]: a loss of the model's own, for each scene and waypoint."""
        raise UserError(
            f"{type(self).__name__}.forward returns a third item. Add auxiliary_loss(extra, truth), or leave it out."
        )


def forward_arguments(kind: type[Model]) -> tuple[str, ...]:
    """The names of the tensors that the model takes, in their order."""
    choices = ", ".join(ARGUMENTS)
    _, *parameters = inspect.signature(kind.forward).parameters.values()
    if kind.forward is Model.forward or not parameters:
        raise ValueError(f"{kind.__name__} has no forward that takes an input. Give it some of: {choices}.")
    for parameter in parameters:
        if parameter.name not in ARGUMENTS or parameter.kind > parameter.POSITIONAL_OR_KEYWORD:
            raise ValueError(
                f"{kind.__name__}.forward takes {parameter.name!r}, which the job cannot give it. "
                f"Use positional arguments with some of these names: {choices}."
            )
    return tuple(parameter.name for parameter in parameters)


def sample_inputs(kind: type[Model]) -> tuple[str, ...]:
    """What a sample must hold for the model."""
    return tuple(dict.fromkeys(ARGUMENTS[name] for name in forward_arguments(kind)))
