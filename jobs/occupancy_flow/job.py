"""The occupancy-flow task as a launcher job, for any model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from pydantic import PositiveInt, field_validator, model_validator
from torch import Tensor
from torch.utils.data import Dataset
from torchmetrics import Metric

from jobs.occupancy_flow.added import added
from jobs.occupancy_flow.batch import expand_argument, expand_truth
from jobs.occupancy_flow.data.augment import AugmentParams
from jobs.occupancy_flow.data.dataset import SceneDataset, check_dataset
from jobs.occupancy_flow.evaluator import Evaluator
from jobs.occupancy_flow.heap import keep_freed_memory
from jobs.occupancy_flow.loss import LossParams, scene_losses
from jobs.occupancy_flow.models.base import forward_arguments, sample_inputs
from jobs.occupancy_flow.models.choice import ModelSettings, build_model, check_file_name, check_grid, model_class
from jobs.occupancy_flow.models.strajnet import STrajNet
from jobs.occupancy_flow.pictures import draw
from jobs.occupancy_flow.raster.grids import Waypoints
from jobs.occupancy_flow.raster.sample import STANDARD_INPUTS
from jobs.occupancy_flow.simulate import simulated_records
from jobs.occupancy_flow.task import task_config
from launcher import Job, Output, UserError

TRAIN_SEED, VAL_SEED = 0, 1
PREVIEW_SCENES, PREVIEW_WAYPOINTS = 2, 4
# Validation reads these too, for its baselines and pictures.
VALIDATION_INPUTS = (*STANDARD_INPUTS, "boxes")


def _as_waypoints(logits: Tensor, flow: Tensor) -> Waypoints:
    observed, occluded = logits.sigmoid().unbind(-1)
    return Waypoints(observed, occluded, flow)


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
        augment: AugmentParams | None = added(None)
        model: ModelSettings = STrajNet.Params()
        loss: LossParams = LossParams()

        @field_validator("task")
        @classmethod
        def _is_a_task(cls, text: str) -> str:
            task_config(text)
            return text

        @model_validator(mode="after")
        def _fits_the_task(self) -> Self:
            config = task_config(self.task)
            self.loss.check_waypoints(config.num_waypoints)
            check_grid(self.model, config)
            return self

    params: Params

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        keep_freed_memory()
        self.config = task_config(params.task)
        self.model = build_model(params.model, self.config)
        self.arguments, self.inputs = forward_arguments(type(self.model)), sample_inputs(type(self.model))

    @classmethod
    def check_data(cls, params: Params) -> int | None:
        config, inputs = task_config(params.task), sample_inputs(model_class(params.model.name))
        check_file_name(params.model)
        if params.val is not None:
            check_dataset(params.val, config, params.val_ids, params.skip_bad, inputs=inputs)
        elif params.val_ids is not None:
            raise UserError("params.val_ids chooses among the scenes of params.val, which is not set. Set it too.")
        if params.train is None:
            return cls._simulated(params).train
        return check_dataset(params.train, config, skip_bad=params.skip_bad, inputs=inputs, augment=params.augment)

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
        return SceneDataset(paths, self.config, skip_bad=params.skip_bad, inputs=self.inputs, augment=params.augment)

    def val_data(self) -> Mapping[str, Dataset]:
        params = self.params
        if params.val is None and params.train is not None:
            return {}
        paths = simulated_records(self._simulated(params).val, VAL_SEED) if params.val is None else params.val
        scenes = SceneDataset(
            paths, self.config, params.val_ids, params.skip_bad, inputs=self.inputs, optional=VALIDATION_INPUTS
        )
        return {"scenes": scenes}

    def _run(self, batch: Mapping[str, Any]) -> tuple[Tensor, Tensor, list[Any]]:
        """The model's logits, its flow, and anything else that it returned. It sees only the inputs that it names."""
        inputs = []
        for name in self.arguments:  # From a comprehension, torch.compile would guard on the scenes' ids as well.
            inputs.append(expand_argument(batch, name, self.config.grid_width_cells))
        shape = (len(inputs[0]), self.config.num_waypoints, *self.config.grid_shape, 2)
        result = self.model(*inputs)
        parts = result if isinstance(result, tuple | list) else (result,)
        found = [tuple(part.shape) if isinstance(part, Tensor) else type(part).__name__ for part in parts]
        if found[:2] != [shape, shape] or len(found) > 3:
            raise UserError(
                f"{type(self.model).__name__}.forward returned {', '.join(map(str, found))}. "
                f"Return logits and flow, each of the shape {shape}: scenes, waypoints, rows, columns, 2."
            )
        logits, flow, *extra = parts
        return logits.float(), flow.float(), extra

    def _auxiliary_loss(self, extra: Any, batch: Mapping[str, Any], truth: Waypoints) -> Tensor:
        targets = truth._asdict()
        if "agents" in self.inputs:
            targets.update(agents=batch["true_agents"], agents_valid=batch["true_agents_valid"])
        loss = self.model.auxiliary_loss(extra, targets)
        if loss.shape != truth.observed.shape[:2]:
            raise UserError(
                f"{type(self.model).__name__}.auxiliary_loss returned the shape {tuple(loss.shape)}. "
                f"Return {tuple(truth.observed.shape[:2])}: a value for each scene and waypoint."
            )
        return loss.float()

    def forward(self, batch: Mapping[str, Any]) -> Output:
        truth = expand_truth(batch)
        logits, flow, extra = self._run(batch)
        auxiliary = self._auxiliary_loss(extra[0], batch, truth) if extra else None
        losses = scene_losses(logits, flow, truth, self.params.loss, batch.get("true_known"), auxiliary)
        return Output(
            losses={name: loss.mean() for name, loss in losses.items()},
            predictions=None if self.training else _as_waypoints(logits, flow),
        )

    @torch.no_grad()
    def predict(self, batch: Mapping[str, Any]) -> Waypoints:
        """Probabilities and flow, in float32, for collated samples on the job's device. They need no truth."""
        logits, flow, _ = self._run(batch)
        return _as_waypoints(logits, flow)

    def evaluator(self, name: str) -> Metric:
        return Evaluator(self.config)

    def preview(self, batch: Mapping[str, Any], output: Output) -> Mapping[str, np.ndarray]:
        truths, pictures = expand_truth(batch), {}
        for index, scenario_id in enumerate(batch["scenario_id"][:PREVIEW_SCENES]):
            truth, prediction = (
                Waypoints(*(grid[index] for grid in grids[:3])) for grids in (truths, output.predictions)
            )
            pictures[scenario_id] = draw(batch["map"][index] / 255, truth, prediction, PREVIEW_WAYPOINTS)
        return pictures
