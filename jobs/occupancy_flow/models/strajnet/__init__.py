"""STrajNet (Liu, Huang and Lv, 2022): occupancy and flow from rasters of the past and the tracks of nearby actors."""

from jobs.occupancy_flow.models.strajnet.network import SmallSTrajNet, STrajNet

__all__ = ["STrajNet", "SmallSTrajNet"]
