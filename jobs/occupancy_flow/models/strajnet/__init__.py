"""STrajNet (Liu, Huang and Lv, 2022): occupancy and flow from rasters of the past and the tracks of nearby actors.

It is channels-last, compiles as one graph, and avoids `grid_sample` so that it can be deterministic. Without the
pedestrian and cyclist channels it has 13,277,788 parameters, as the port STrajNet-torch has.

It mends these faults of the authors' code and of the port:

- In both, flow-guided attention discards what it has sampled, has a transposed sampling grid, and reads its bias table
  off centre.
- In both, the warp term takes its factor from the true grids and treats a probability as a logit, so it hardly differs
  between true and zero flow. It and the flow term pool the whole batch, and are NaN if that has no vehicle.
- The port's flow-guided attention reshapes without a permute, which mixes channels with positions. Its
  cross-attention's LayerNorm has an epsilon of 1e3, which all but cuts off the trajectories. It has an extra ELU in the
  actor block, and exact GELU.
- The port counts a step with x = 0 as missing, so the ego's current state is always masked, and missing steps enter the
  maximum over a track.

Two choices are our own, and unmeasured on the full dataset: positions and velocities are scaled to near the unit range,
and occupancy starts at a probability of 0.01.
"""

from jobs.occupancy_flow.models.strajnet.network import SmallSTrajNet, STrajNet

__all__ = ["STrajNet", "SmallSTrajNet"]
