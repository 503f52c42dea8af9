"""Occupancy-flow prediction on the Waymo Open Motion Dataset, from raw records to a leaderboard submission."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jobs.occupancy_flow.job import OccupancyFlow
    from jobs.occupancy_flow.metrics import OccupancyFlowMetric, score
    from jobs.occupancy_flow.models.base import Model
    from jobs.occupancy_flow.raster.grids import Waypoints, ground_truth
    from jobs.occupancy_flow.task import task_config
    from jobs.occupancy_flow.womd.reader import read_scenes

__all__ = [
    "Model",
    "OccupancyFlow",
    "OccupancyFlowMetric",
    "Waypoints",
    "ground_truth",
    "read_scenes",
    "score",
    "task_config",
]

# Imported on first use: reading and rasterising need no torch.
_HOMES = {
    "Model": "models.base",
    "OccupancyFlow": "job",
    "OccupancyFlowMetric": "metrics",
    "Waypoints": "raster.grids",
    "ground_truth": "raster.grids",
    "read_scenes": "womd.reader",
    "score": "metrics",
    "task_config": "task",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
