"""STrajNet on the occupancy-flow task, as a launcher job."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import PositiveInt, field_validator
from torch import Tensor
from torch.utils.data import Dataset
from torchmetrics import Metric

from jobs.occupancy_flow.batch import Batch, expand
from jobs.occupancy_flow.data.dataset import SceneDataset, check_dataset
from jobs.occupancy_flow.loss import LossParams, scene_losses
from jobs.occupancy_flow.metrics import OccupancyFlowMetric
from jobs.occupancy_flow.model import GRID_MULTIPLE, ModelParams, STrajNet
from jobs.occupancy_flow.pictures import draw
from jobs.occupancy_flow.raster.grids import Waypoints
from jobs.occupancy_flow.simulate import simulated_records
from jobs.occupancy_flow.task import task_config
from launcher import Job, Output, UserError

TRAIN_SEED, VAL_SEED = 0, 1
PREVIEW_SCENES, PREVIEW_WAYPOINTS = 2, 4


def _as_waypoints(logits: Tensor, flow: Tensor) -> Waypoints:
    observed, occluded = logits.sigmoid().unbind(-1)
    return Waypoints(observed, occluded, flow)


class Evaluator(Metric):
    """The seven metrics of the model and, under `baseline`, of predicting that no vehicle moves."""

    full_state_update = False

    def __init__(self) -> None:
        super().__init__()
        self.model, self.baseline = OccupancyFlowMetric(), OccupancyFlowMetric()

    def update(self, batch: Mapping[str, Any], output: Output) -> None:
        inputs, prediction = expand(batch), output.predictions
        assert inputs.truth is not None
        present = inputs.present[:, None].expand_as(prediction.observed)
        still = Waypoints(present, torch.zeros_like(present), torch.zeros_like(prediction.flow))
        self.model.update(inputs.truth, prediction)
        self.baseline.update(inputs.truth, still)

    def compute(self) -> dict[str, Any]:
        return {**self.model.compute(), "baseline": self.baseline.compute()}

    def reset(self) -> None:
        super().reset()
        self.model.reset()
        self.baseline.reset()


class Simulated(Job.Params):
    """How many scenes to simulate when `params.train` is not given."""

    train: PositiveInt
    val: PositiveInt


class OccupancyFlow(Job):
    class Params(Job.Params):
        task: str = ""
        train: Path | list[Path] | None = None
        val: Path | list[Path] | None = None
        val_ids: Path | None = None
        skip_bad: bool = False
        simulated: Simulated | None = None
        model: ModelParams = ModelParams()
        loss: LossParams = LossParams()

        @field_validator("task")
        @classmethod
        def _fits_the_model(cls, text: str) -> str:
            height, width = task_config(text).grid_shape
            if height % GRID_MULTIPLE or width % GRID_MULTIPLE:
                raise ValueError(f"the grid is {height} x {width} cells. Make both sides multiples of {GRID_MULTIPLE}.")
            return text

    params: Params

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        self.config = config = task_config(params.task)
        self.model = STrajNet(
            params.model, grid=config.grid_shape, steps=config.history_steps, waypoints=config.num_waypoints
        )

    @classmethod
    def check_data(cls, params: Params) -> int | None:
        config = task_config(params.task)
        if params.val is not None:
            check_dataset(params.val, config, params.val_ids, params.skip_bad)
        elif params.val_ids is not None:
            raise UserError("params.val_ids chooses among the scenes of params.val, which is not set. Set it too.")
        if params.train is None:
            return cls._simulated(params).train
        return check_dataset(params.train, config, skip_bad=params.skip_bad)

    @staticmethod
    def _simulated(params: Params) -> Simulated:
        if params.simulated is None:
            raise UserError(
                "There is no training data. Add params.train=PATH and params.val=PATH, each a file, folder or glob "
                "of Waymo records, or use the config occupancy_flow/demo, which simulates its own."
            )
        return params.simulated

    def train_data(self) -> Dataset:
        params = self.params
        paths = simulated_records(self._simulated(params).train, TRAIN_SEED) if params.train is None else params.train
        return SceneDataset(paths, self.config, skip_bad=params.skip_bad)

    def val_data(self) -> Mapping[str, Dataset]:
        params = self.params
        if params.val is not None:
            return {"scenes": SceneDataset(params.val, self.config, params.val_ids, params.skip_bad)}
        if params.train is None:
            return {"scenes": SceneDataset(simulated_records(self._simulated(params).val, VAL_SEED), self.config)}
        return {}

    def _run(self, inputs: Batch) -> tuple[Tensor, Tensor]:
        return self.model(inputs.history, inputs.flow, inputs.map, inputs.actors, inputs.actors_valid)

    def forward(self, batch: Mapping[str, Any]) -> Output:
        inputs = expand(batch)
        assert inputs.truth is not None, "a batch without truth has no loss; call predict()"
        logits, flow = self._run(inputs)
        losses = scene_losses(logits, flow, inputs.truth, self.params.loss)
        return Output(
            losses={name: loss.mean() for name, loss in losses.items()},
            predictions=None if self.training else _as_waypoints(logits, flow),
        )

    @torch.no_grad()
    def predict(self, batch: Mapping[str, Any]) -> Waypoints:
        """Probabilities and flow, in float32, for collated samples on the job's device. They need no truth."""
        return _as_waypoints(*self._run(expand(batch)))

    def evaluator(self, name: str) -> Metric:
        return Evaluator()

    def preview(self, batch: Mapping[str, Any], output: Output) -> Mapping[str, np.ndarray]:
        inputs, pictures = expand(batch), {}
        assert inputs.truth is not None
        for index, scenario_id in enumerate(batch["scenario_id"][:PREVIEW_SCENES]):
            truth, prediction = (
                Waypoints(*(grid[index] for grid in grids[:3])) for grids in (inputs.truth, output.predictions)
            )
            pictures[scenario_id] = draw(inputs.map[index], truth, prediction, PREVIEW_WAYPOINTS)
        return pictures
