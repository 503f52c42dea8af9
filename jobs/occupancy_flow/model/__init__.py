"""STrajNet (Liu, Huang and Lv, 2022): occupancy and flow from rasters of the past and the tracks of nearby actors."""

from jobs.occupancy_flow.model.settings import ModelParams
from jobs.occupancy_flow.model.strajnet import GRID_MULTIPLE, STrajNet

__all__ = ["GRID_MULTIPLE", "ModelParams", "STrajNet"]
