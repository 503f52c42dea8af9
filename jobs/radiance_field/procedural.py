"""The default scene, ray-traced on the spot: a ring of glossy balls round a striped one, on a chequered disc."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from jobs.radiance_field.views import Views, camera_rays

FIELD_OF_VIEW, DISTANCE, PIXELS = 0.7, 4.0, 96
FLOOR_HEIGHT, FLOOR_RADIUS = -0.5, 1.25
VIEW_COUNTS = {"train": 48, "val": 6}

_TURNS = torch.arange(5) * 2 * math.pi / 5
RADII = torch.tensor([0.5, 0.2, 0.3, 0.22, 0.28, 0.25])
CENTRES = torch.stack([F.pad(0.85 * _TURNS.cos(), (1, 0)), F.pad(0.85 * _TURNS.sin(), (1, 0)), FLOOR_HEIGHT + RADII], 1)
PAINTS = torch.tensor([[9, 5, 1], [9, 1, 1], [1, 7, 2], [1, 3, 9], [9, 8, 1], [7, 2, 8]]) / 10
LIGHT = F.normalize(torch.tensor([0.5, -0.3, 0.8]), dim=0)


def _nearest_ball(origin: Tensor, direction: Tensor) -> tuple[Tensor, Tensor]:
    """The distance to the first ball along each ray (infinite for none), and which ball it is."""
    towards = CENTRES - origin[:, None]
    along = (towards * direction[:, None]).sum(-1)
    distance = along - (RADII**2 - towards.square().sum(-1) + along**2).sqrt()
    return distance.where(distance > 1e-3, torch.inf).min(1)


def _trace(origin: Tensor, direction: Tensor) -> Tensor:
    to_ball, ball = _nearest_ball(origin, direction)
    to_floor = (FLOOR_HEIGHT - origin[:, 2]) / direction[:, 2]
    on_disc = (origin + to_floor[:, None] * direction)[:, :2].norm(dim=1) < FLOOR_RADIUS
    distance = torch.minimum(to_ball, to_floor.where(on_disc, torch.inf))
    point, on_ball = origin + distance[:, None] * direction, (distance == to_ball)[:, None]

    stripe = (ball == 0) & ((point[:, 2] * 5).floor() % 2 == 0)
    chequer = (point[:, :2] * 2.5).floor().sum(1, keepdim=True) % 2
    paint = torch.where(on_ball, PAINTS[ball].where(~stripe[:, None], 0.9), 0.35 + 0.4 * chequer)
    normal = torch.where(on_ball, F.normalize(point - CENTRES[ball], dim=1), torch.tensor([0.0, 0.0, 1.0]))
    lit = _nearest_ball(point, LIGHT.expand_as(point))[0].isinf()
    diffuse = 0.45 + 0.55 * lit * (normal @ LIGHT).relu()
    highlight = 0.5 * lit * (normal * F.normalize(LIGHT - direction, dim=1)).sum(1).relu() ** 30
    return (paint * diffuse[:, None] + on_ball * highlight[:, None]).clamp(0, 1).where(distance.isfinite()[:, None], 1)


def _pose(azimuth: float, elevation: float) -> Tensor:
    """A camera that looks at the origin."""
    right = torch.tensor([-math.sin(azimuth), math.cos(azimuth), 0])
    back = torch.tensor([math.cos(azimuth), math.sin(azimuth), math.tan(elevation)]) * math.cos(elevation)
    pose = torch.eye(4)
    pose[:3] = torch.stack([right, torch.linalg.cross(back, right), back, DISTANCE * back], 1)
    return pose


def procedural_views(split: str, downscale: int = 1) -> Views:
    """Cameras on a spiral over the scene. The validation views fall between the training views."""
    count, side = VIEW_COUNTS[split], math.ceil(PIXELS / downscale)
    golden_angle, phase = math.pi * (3 - math.sqrt(5)), float(split == "val")
    poses = [_pose(view * golden_angle + phase, 0.25 + 0.9 * (view + 0.5) / count) for view in range(count)]
    # Four rays to a pixel smooth the edges, as a camera would.
    size, pixel = (2 * side, 2 * side), torch.arange(4 * side * side)
    images = torch.stack([_trace(*camera_rays(pose, FIELD_OF_VIEW, size, pixel)) for pose in poses])
    images = images.view(count, side, 2, side, 2, 3).mean((2, 4))
    return Views((255 * images).round().byte(), torch.stack(poses), FIELD_OF_VIEW)
