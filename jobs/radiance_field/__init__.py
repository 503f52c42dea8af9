"""A compact neural radiance field: feature grids, a small MLP and an occupancy grid that skips empty space."""

from jobs.radiance_field.job import RadianceField

__all__ = ["RadianceField"]
