"""The field and its renderer. Positions are in the unit cube, and densities are per side of that cube."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

GEOMETRY_FEATURES = 15
LOG_MAX_DENSITY = 12.0
EMPTY_DENSITY, DECAY = 1.0, 0.7
POINTS_PER_CHUNK = 2**16


class FeatureGrid(nn.Module):
    """Learned features on a lattice, read trilinearly. Unlike `grid_sample`, indexing has a deterministic backward."""

    strides: Tensor
    corners: Tensor

    def __init__(self, resolution: int, features: int) -> None:
        super().__init__()
        self.resolution = resolution
        self.table = nn.Parameter(1e-2 * torch.randn((resolution + 1) ** 3, features))
        strides = (resolution + 1) ** torch.tensor([2, 1, 0])
        self.register_buffer("strides", strides, persistent=False)
        self.register_buffer("corners", torch.cartesian_prod(*[torch.arange(2)] * 3) @ strides, persistent=False)

    def forward(self, position: Tensor) -> Tensor:
        position = position * self.resolution
        cell = position.floor().clamp(0, self.resolution - 1)
        x, y, z = torch.stack([1 - (position - cell), position - cell]).unbind(2)
        weights = (x[:, None, None] * y[:, None] * z).flatten(0, 2)
        index = self.corners[:, None] + (cell.long() * self.strides).sum(1)
        values = self.table.index_select(0, index.flatten()).unflatten(0, index.shape)
        return (values * weights[..., None]).sum(0)


class Field(nn.Module):
    """Density from grids of several resolutions, and a colour that also depends on the direction of view."""

    def __init__(self, resolutions: Sequence[int], features: int, width: int) -> None:
        super().__init__()
        self.grids = nn.ModuleList(FeatureGrid(resolution, features) for resolution in resolutions)
        self.geometry = nn.Sequential(
            nn.Linear(len(resolutions) * features, width), nn.ReLU(), nn.Linear(width, 1 + GEOMETRY_FEATURES)
        )
        self.colour = nn.Sequential(nn.Linear(GEOMETRY_FEATURES + 3, width), nn.ReLU(), nn.Linear(width, 3))

    def _shape(self, position: Tensor) -> tuple[Tensor, Tensor]:
        x = self.geometry(torch.cat([grid(position) for grid in self.grids], 1)).float()
        return x[:, 0].clamp(max=LOG_MAX_DENSITY).exp(), x[:, 1:]

    def density(self, position: Tensor) -> Tensor:
        return self._shape(position)[0]

    def forward(self, position: Tensor, direction: Tensor) -> tuple[Tensor, Tensor]:
        density, features = self._shape(position)
        return density, self.colour(torch.cat([features, direction], 1)).float().sigmoid()


class OccupancyGrid(nn.Module):
    """Which cells of the cube may hold matter. It remembers a fading peak of each cell's density."""

    peak: Tensor
    occupied: Tensor

    def __init__(self, resolution: int) -> None:
        super().__init__()
        self.resolution = resolution
        self.register_buffer("peak", torch.zeros((resolution,) * 3))
        self.register_buffer("occupied", torch.ones((resolution,) * 3, dtype=torch.bool))

    @torch.no_grad()
    def refresh(self, density: Callable[[Tensor], Tensor]) -> None:
        cells = torch.cartesian_prod(*[torch.arange(self.resolution, device=self.peak.device)] * 3)
        points = (cells + torch.rand(cells.shape, device=cells.device)) / self.resolution
        now = torch.cat([density(chunk) for chunk in points.split(POINTS_PER_CHUNK)])
        self.peak.copy_(torch.maximum(DECAY * self.peak, now.view_as(self.peak)))
        # While the whole field is still faint, keep its denser part.
        self.occupied.copy_(self.peak >= self.peak.mean().clamp(max=EMPTY_DENSITY))

    def forward(self, position: Tensor) -> Tensor:
        return self.occupied[(position * self.resolution).long().clamp(0, self.resolution - 1).unbind(-1)]


def render(
    field: Field, occupancy: OccupancyGrid, origin: Tensor, direction: Tensor, steps: int, jitter: bool
) -> tuple[Tensor, int]:
    """The colours of rays, [n, 3], over a white background, and the number of points at which the field was read."""
    colour, _, _, points = _march(field, occupancy, origin, direction, steps, jitter)
    return colour, points


def render_with_depth(
    field: Field, occupancy: OccupancyGrid, origin: Tensor, direction: Tensor, steps: int
) -> tuple[Tensor, Tensor]:
    """The colours of rays, and the mean distance at which each ends: infinite for one that mostly passes through."""
    colour, depth, weight, _ = _march(field, occupancy, origin, direction, steps, jitter=False)
    opacity = weight.sum(1)
    return colour, ((weight * depth).sum(1) / opacity).where(opacity > 0.5, torch.inf)


def _march(
    field: Field, occupancy: OccupancyGrid, origin: Tensor, direction: Tensor, steps: int, jitter: bool
) -> tuple[Tensor, Tensor, Tensor, int]:
    """The rays' colours; the distance and the weight of each point along them; and how many points were read."""
    inverse = 1 / direction.where(direction != 0, 1e-9)
    low, high = -origin * inverse, (1 - origin) * inverse
    near = torch.minimum(low, high).amax(1, keepdim=True).clamp(min=0)
    stride = (torch.maximum(low, high).amin(1, keepdim=True) - near).clamp(min=0) / steps
    depth = near + stride * (torch.arange(steps, device=origin.device) + (torch.rand_like(near) if jitter else 0.5))
    position = origin[:, None] + depth[..., None] * direction[:, None]

    ray, step = (occupancy(position) & (stride > 0)).nonzero(as_tuple=True)
    density, colour = field(position[ray, step], direction[ray])

    thickness = torch.zeros_like(depth).index_put((ray, step), density) * stride
    weight = (1 - (-thickness).exp()) * (thickness - thickness.cumsum(1)).exp()
    return torch.ones_like(origin).index_add(0, ray, weight[ray, step, None] * (colour - 1)), depth, weight, len(ray)
