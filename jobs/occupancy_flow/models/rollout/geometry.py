"""Points and poses in metres. The last axis of a point is (x, y)."""

from typing import NamedTuple

import torch
from torch import Tensor

from jobs.occupancy_flow.womd.scene import STEP_SECONDS


def unit(angle: Tensor) -> Tensor:
    return torch.stack([angle.cos(), angle.sin()], -1)


def seen_from(vectors: Tensor, facing: Tensor) -> Tensor:
    """The vectors as (ahead, left) of one who faces along the unit vector `facing`."""
    (x, y), (cos, sin) = vectors.unbind(-1), facing.unbind(-1)
    return torch.stack([cos * x + sin * y, cos * y - sin * x], -1)


def squash(meters: Tensor) -> Tensor:
    """Brings any distance or speed near the unit range, and keeps small differences near zero visible."""
    return meters.sign() * meters.abs().log1p() / 2


def take(values: Tensor, rows: Tensor) -> Tensor:
    """Each scene's own `rows`, [B, ...], of `values`, [B, N, ...]."""
    scenes = torch.arange(len(rows), device=rows.device).view(-1, *[1] * (rows.dim() - 1))
    return values[scenes, rows]


class Table(NamedTuple):
    """One of the inputs, [B, N, ..., features], and the mask of its valid entries."""

    values: Tensor
    valid: Tensor


class Boxes(NamedTuple):
    """Agents as they are now: [B, N], or [B, N, 2]."""

    position: Tensor
    velocity: Tensor
    yaw: Tensor
    size: Tensor  # length and width
    is_vehicle: Tensor
    is_seen: Tensor  # at any step
    age_seconds: Tensor  # since it was last seen

    def take(self, rows: Tensor) -> "Boxes":
        return Boxes(*(take(values, rows) for values in self))


def present_boxes(agents: Tensor, valid: Tensor) -> Boxes:
    """From tracks, [B, N, T, 10]. An agent that is hidden now is carried on from where it was last seen."""
    steps = valid.shape[2]
    last = (valid * torch.arange(steps, device=valid.device)).amax(2)
    state = agents.take_along_dim(last[..., None, None], 2)[:, :, 0]
    age, velocity = (steps - 1 - last) * STEP_SECONDS, state[..., 2:4]
    position = state[..., :2] + velocity * age[..., None]
    return Boxes(position, velocity, state[..., 4], state[..., 5:7], state[..., 7] > 0, valid.any(2), age)
