"""Renders what a camera sees: coarsely while it moves, and ever more sharply once it rests."""

import math
import time
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from jobs.radiance_field.field import render_with_depth
from jobs.radiance_field.job import RAYS_PER_CHUNK, RadianceField
from jobs.radiance_field.views import camera_rays

COARSE_SECONDS = 0.08
REST_SECONDS = 0.3
FEWEST_ROWS = 24
FAR = 100.0  # the depth of the background


class Shot(NamedTuple):
    """All that a picture depends on, but for the weights."""

    pose: tuple[tuple[float, ...], ...]  # camera to world, as in `Views`
    field_of_view: float  # across the width, in radians
    aspect: float
    rows: int  # at rest
    shows_depth: bool


class Frame(NamedTuple):
    pixels: np.ndarray  # uint8 [rows, columns, 3]
    depth: np.ndarray  # [rows, columns], along the camera's axis
    step: int
    is_sharp: bool


@dataclass
class Camera:
    """One browser's. Whoever drives it keeps `job` and `shot` up to date."""

    job: RadianceField
    shot: Shot
    _rays_per_second: float = 2e4

    def frames(self) -> Iterator[Frame | bool]:
        """Never ends, and gives way after each piece of work: with a frame, or with whether more is to be done."""
        while True:
            shot, moved = self.shot, time.monotonic()
            rows = int(math.sqrt(self._rays_per_second * COARSE_SECONDS / shot.aspect))
            rows = min(max(rows, FEWEST_ROWS), shot.rows)
            shown = yield from self._render(shot, rows, must_finish=True)
            while self.shot == shot:
                if time.monotonic() < moved + REST_SECONDS or (rows == shot.rows and shown is self.job):
                    yield False
                    continue
                rows = shot.rows if 4 * rows > shot.rows else 3 * rows
                shown = yield from self._render(shot, rows, must_finish=False)

    def _render(self, shot: Shot, rows: int, must_finish: bool) -> Generator[Frame | bool, None, RadianceField]:
        """Returns the job that it has used: a new checkpoint does not come into the middle of a picture."""
        job, size, pose = self.job, (rows, max(1, round(rows * shot.aspect))), torch.tensor(shot.pose)
        pieces, seconds = [], 0.0
        for pixel in torch.arange(math.prod(size)).split(RAYS_PER_CHUNK):
            if self.shot != shot and not must_finish:
                return job
            start = time.perf_counter()
            pieces.append(_trace(job, pose, *camera_rays(pose, shot.field_of_view, size, pixel)))
            seconds += time.perf_counter() - start
            yield True
        self._rays_per_second = math.prod(size) / seconds
        colour, depth = (torch.cat(each).unflatten(0, size) for each in zip(*pieces, strict=True))
        picture = _shades(depth) if shot.shows_depth else colour
        pixels = picture.nan_to_num().clamp(0, 1).mul(255).round().byte()
        yield Frame(pixels.numpy(), depth.nan_to_num(FAR, FAR).numpy(), job.progress.step, rows == shot.rows)
        return job


@torch.no_grad()
def _trace(job: RadianceField, pose: Tensor, origin: Tensor, direction: Tensor) -> tuple[Tensor, Tensor]:
    side, device = 2 * job.params.bound, job.occupancy.peak.device
    rays = (origin / side + 0.5).to(device), direction.to(device)
    colour, distance = render_with_depth(job.field, job.occupancy, *rays, job.params.steps_per_ray)
    return colour.cpu(), distance.cpu() * side * (direction @ -pose[:3, 2])


def _shades(depth: Tensor) -> Tensor:
    """Grey, from light for the nearest surface in view to dark for the farthest. The background is black."""
    hit = depth.isfinite()
    near, far = depth[hit].aminmax() if hit.any() else (0.0, 1.0)
    grey = 1 - 0.85 * (depth - near) / (far - near + 1e-6)
    return grey.where(hit, 0)[..., None].expand(-1, -1, 3)
