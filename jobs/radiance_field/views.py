"""Posed pictures of a scene, the rays through their pixels, and the datasets made of those."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import Dataset

ROUNDS_PER_EPOCH = 1000


class Rays(NamedTuple):
    """Origins, unit directions and the colours seen along them, each [..., 3]."""

    origin: Tensor
    direction: Tensor
    colour: Tensor


def camera_rays(pose: Tensor, field_of_view: float, size: tuple[int, int], pixel: Tensor) -> tuple[Tensor, Tensor]:
    """The rays through pixels numbered row by row. As in Blender, a camera looks along -z with +y up."""
    height, width = size
    focal = width / 2 / math.tan(field_of_view / 2)
    x, y = pixel % width + 0.5 - width / 2, height / 2 - pixel // width - 0.5
    direction = F.normalize(torch.stack([x, y, torch.full_like(x, -focal)], -1) @ pose[:3, :3].T, dim=-1)
    return pose[:3, 3].expand_as(direction), direction


@dataclass(frozen=True)
class Views:
    """`images` is uint8 [n, height, width, 3], `poses` camera-to-world [n, 4, 4]; the angle is in radians."""

    images: Tensor
    poses: Tensor
    field_of_view: float

    def __len__(self) -> int:
        return len(self.images)

    @property
    def size(self) -> tuple[int, int]:
        return self.images.shape[1], self.images.shape[2]

    def rays(self, view: int, pixel: Tensor) -> Rays:
        origin, direction = camera_rays(self.poses[view], self.field_of_view, self.size, pixel)
        return Rays(origin, direction, self.images[view].flatten(0, 1)[pixel] / 255)


class RandomRays(Dataset):
    """Each sample is `count` random rays of one view. The job uses as many of them as its controller asks for."""

    def __init__(self, views: Views, count: int) -> None:
        self.views, self.count = views, count

    def __len__(self) -> int:
        return len(self.views) * ROUNDS_PER_EPOCH

    def __getitem__(self, index: int) -> Rays:
        return self.views.rays(index % len(self.views), torch.randint(math.prod(self.views.size), (self.count,)))


class WholeViews(Dataset):
    """Each sample is all the rays of one view, [height, width, 3]."""

    deterministic = True

    def __init__(self, views: Views) -> None:
        self.views = views

    def __len__(self) -> int:
        return len(self.views)

    def __getitem__(self, index: int) -> Rays:
        return self.views.rays(index, torch.arange(math.prod(self.views.size)).view(self.views.size))
