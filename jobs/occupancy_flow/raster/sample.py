"""A scene as one compact training sample. `batch.py` expands a batch of them for the model."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jobs.occupancy_flow.raster import vectors
from jobs.occupancy_flow.raster.actors import select_actors
from jobs.occupancy_flow.raster.grids import Rasteriser, Waypoints, draw_waypoints
from jobs.occupancy_flow.raster.roadmap import THINNEST_LINE_METERS, draw_map
from jobs.occupancy_flow.raster.view import EgoView
from jobs.occupancy_flow.task import TaskConfig
from jobs.occupancy_flow.womd.scene import AGENT_TYPES, Scene
from launcher import UserError

Sample = dict[str, Any]
"""`scenario_id`, and NumPy arrays whose shapes follow from the config. Occupancy is packed 8 columns to a byte.

    history          uint8    [2, T, 2H, 2W / 8]  vehicles; pedestrians or cyclists
    flow             float32  [2H, 2W, 2]         of vehicles, from the current step back to the first
    map              uint8    [3, H, W]
    actors           float32  [64, T, 8]
    actors_valid     bool     [64, T]
    true_occupancy   uint8    [3, K, H, W / 8]    observed, occluded, flow origin; absent in the test split
    true_flow        float32  [K, H, W, 2]        likewise

Those are the standard inputs, which every kind of data has. docs/occupancy-flow.md lists the others.
"""
Inputs = Collection[str]
STANDARD_INPUTS = ("history", "flow", "map", "actors")


def input_grid(config: TaskConfig) -> TaskConfig:
    """The grid of the history: twice the size, with the task's grid in its middle."""
    height, width = config.grid_shape
    return replace(
        config,
        grid_height_cells=2 * height,
        grid_width_cells=2 * width,
        sdc_y_in_grid=config.sdc_y_in_grid + height // 2,
        sdc_x_in_grid=config.sdc_x_in_grid + width // 2,
    )


def pack_truth(truth: Waypoints) -> Sample:
    occupancy = [np.packbits(grid, axis=-1) for grid in (truth.observed, truth.occluded, truth.flow_origin)]
    return {"true_occupancy": np.stack(occupancy), "true_flow": truth.flow}


def require_truth(sample: Sample, where: object) -> Sample:
    if "true_flow" not in sample:
        raise UserError(
            f"{where}: scene {sample['scenario_id']} has no future, as in the test split. "
            "Use the training or validation split."
        )
    return sample


def _history(view: EgoView) -> np.ndarray:
    raster, types = Rasteriser(view.tracks, input_grid(view.config)), view.scene.agent_types
    others = np.isin(types, [AGENT_TYPES["pedestrians"], AGENT_TYPES["cyclists"]])
    history = [
        [np.packbits(raster.occupancy(agents, [step]), axis=-1) for step in range(view.now + 1)]
        for agents in (types == AGENT_TYPES["vehicles"], others)
    ]
    return np.array(history)


def _past_flow(view: EgoView, spans: Sequence[tuple[int, int]], dtype: type = np.float32) -> np.ndarray:
    """The vehicles' flow for each span, which is a step and the earlier one that the flow leads back to."""
    vehicles = view.scene.agent_types == AGENT_TYPES["vehicles"]
    return Rasteriser(view.tracks, input_grid(view.config)).flows(vehicles, spans, dtype)


def _wide_map(view: EgoView) -> np.ndarray:
    """Antialiasing doubles the time, so it is kept for grids whose cells are wider than the thinnest line."""
    antialias = view.config.pixels_per_meter * THINNEST_LINE_METERS < 1
    return draw_map(EgoView(view.scene, input_grid(view.config)), antialias)


GRIDS: dict[str, Callable[[EgoView], np.ndarray]] = {
    "history": _history,
    "flow": lambda view: _past_flow(view, [(view.now, 0)])[0],
    "map": draw_map,
    # By far the largest input. Its values are a few cells, which half precision holds to a hundredth of one.
    "step_flow": lambda view: _past_flow(view, [(step + 1, step) for step in range(view.now)], np.float16),
    "wide_map": _wide_map,
}
TABLES: dict[str, Callable[[EgoView], vectors.Table]] = {
    "actors": select_actors,
    "agents": vectors.agents,
    "boxes": vectors.boxes,
    "lanes": vectors.lanes,
    "lights": vectors.lights,
    "stop_signs": vectors.stop_signs,
}
INPUTS = (*GRIDS, *TABLES)


def make_sample(scene: Scene, config: TaskConfig, inputs: Inputs = STANDARD_INPUTS) -> Sample:
    view = EgoView(scene, config)
    sample: Sample = {"scenario_id": scene.scenario_id}
    sample |= {name: draw(view) for name, draw in GRIDS.items() if name in inputs}
    for name, tabulate in TABLES.items():
        if name in inputs:
            sample[name], sample[f"{name}_valid"] = tabulate(view)
    if scene.has_future:
        sample |= pack_truth(draw_waypoints(view, AGENT_TYPES["vehicles"]))
        if "agents" in inputs:
            sample["true_agents"], sample["true_agents_valid"] = vectors.agent_futures(view)
    return sample
