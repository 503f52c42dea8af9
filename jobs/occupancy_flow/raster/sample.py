"""A scene as one compact training sample. `batch.expand` turns a batch of them into the model's inputs."""

from dataclasses import replace
from typing import Any

import numpy as np

from jobs.occupancy_flow.raster.actors import select_actors
from jobs.occupancy_flow.raster.grids import Rasteriser, Waypoints, draw_waypoints
from jobs.occupancy_flow.raster.roadmap import draw_map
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
"""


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


def make_sample(scene: Scene, config: TaskConfig) -> Sample:
    view = EgoView(scene, config)
    raster = Rasteriser(view.tracks, input_grid(config))
    vehicles = scene.agent_types == AGENT_TYPES["vehicles"]
    others = np.isin(scene.agent_types, [AGENT_TYPES["pedestrians"], AGENT_TYPES["cyclists"]])
    history = [
        [np.packbits(raster.occupancy(agents, [step]), axis=-1) for step in range(config.history_steps)]
        for agents in (vehicles, others)
    ]
    actors, actors_valid = select_actors(view)
    sample = {
        "scenario_id": scene.scenario_id,
        "history": np.array(history),
        "flow": raster.flow(vehicles, view.now, 0),
        "map": draw_map(view),
        "actors": actors,
        "actors_valid": actors_valid,
    }
    return sample | pack_truth(draw_waypoints(view, AGENT_TYPES["vehicles"])) if scene.has_future else sample
