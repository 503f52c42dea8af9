"""Rollout: drives each vehicle along the lanes into a few futures, and draws them."""

from jobs.occupancy_flow.models.rollout.network import Rollout

__all__ = ["Rollout"]
