"""What the job asks of a model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from pydantic import field_validator
from torch import Tensor, nn

from jobs.occupancy_flow.raster.sample import STANDARD_INPUTS
from jobs.occupancy_flow.task import TaskConfig
from launcher import Job


class Model(nn.Module):
    """Predicts occupancy and flow from the `inputs` that it names. docs/occupancy-models.md describes the tensors."""

    class Params(Job.Params):
        """The config's `params.model`."""

        name: str | Path = "strajnet"

        @field_validator("name")
        @classmethod
        def _file_as_path(cls, name: str | Path) -> str | Path:
            """The launcher makes a `Path` absolute, from the config file in which it is written."""
            return Path(name) if ".py:" in str(name) else str(name)

    inputs: ClassVar[tuple[str, ...]] = STANDARD_INPUTS
    grid_multiple: ClassVar[int] = 1  # The grid's sides must be multiples of this.
    params: Any

    def __init__(self, params: Any, task: TaskConfig) -> None:
        super().__init__()
        self.params, self.task = params, task

    def forward(self, inputs: Mapping[str, Tensor]) -> tuple[Any, ...]:
        """Logits (observed, occluded) and flow (dx, dy, in cells), both [B, K, H, W, 2].

        A third item, if there is one, goes to `auxiliary_loss`.
        """
        raise NotImplementedError(f"{type(self).__name__} has no forward(inputs).")

    def auxiliary_loss(self, extra: Any, truth: Mapping[str, Tensor]) -> Tensor:
        """[B, K]: a loss of the model's own, for each scene and waypoint."""
        raise NotImplementedError(f"{type(self).__name__} returns a third item, but has no auxiliary_loss().")
