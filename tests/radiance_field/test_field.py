import math

import pytest
import torch
import torch.nn.functional as F

from jobs.radiance_field.field import FeatureGrid, Field, OccupancyGrid, render


def red_ball(position, direction=None):
    """Density 5 within 0.2 of the cube's centre."""
    return 5.0 * ((position - 0.5).norm(dim=1) < 0.2), torch.tensor([1.0, 0, 0]).expand_as(position)


def test_a_feature_grid_is_read_trilinearly():
    grid = FeatureGrid(4, 2)
    position = torch.cat([torch.rand(50, 3, generator=torch.Generator().manual_seed(0)), torch.eye(3)])
    volume = grid.table.T.reshape(1, 2, 5, 5, 5)
    expected = F.grid_sample(volume, 2 * position.flip(1)[None, None, None] - 1, align_corners=True)
    torch.testing.assert_close(grid(position), expected[0, :, 0, 0].T)


def test_rendering_follows_beers_law_and_skipping_empty_space_changes_nothing():
    # Through the ball, from inside it, past it, past the cube, and away from the cube.
    origin = torch.tensor([[-1, 0.5, 0.5], [0.5, 0.5, 0.5], [-1, 0.9, 0.5], [-1, 2, 0.5], [2, 0.5, 0.5]])
    direction = torch.tensor([1.0, 0, 0]).expand_as(origin)
    expected = torch.tensor([[1, math.exp(-5 * path), math.exp(-5 * path)] for path in (0.4, 0.2, 0, 0, 0)])
    occupancy = OccupancyGrid(10)
    colour, points = render(red_ball, occupancy, origin, direction, steps=200, jitter=False)
    torch.testing.assert_close(colour, expected)
    assert points == 3 * 200

    occupancy.refresh(lambda position: 5.0 * ((position - 0.5).abs().amax(1) < 0.2))
    colour, points = render(red_ball, occupancy, origin, direction, steps=200, jitter=False)
    torch.testing.assert_close(colour, expected)
    assert points == 2 * 80


def test_the_occupancy_grid_forgets_matter_that_has_gone():
    occupancy = OccupancyGrid(4)
    occupancy.refresh(lambda position: 50.0 * (position[:, 0] < 0.5))
    shares = []
    for _ in range(15):
        occupancy.refresh(lambda position: 50.0 * (position[:, 0] >= 0.75))
        shares.append(occupancy.occupied.float().mean().item())
    assert (shares[0], shares[-1]) == (0.75, 0.25)


@pytest.mark.parametrize("jitter", [False, True])
def test_rays_that_all_miss_give_white_and_zero_gradients(jitter):
    field = Field([2], 2, 4)
    colour, points = render(field, OccupancyGrid(2), torch.full((3, 3), 2.0), torch.eye(3), steps=8, jitter=jitter)
    colour.sum().backward()
    assert (points, colour.min()) == (0, 1)
    assert not any(parameter.grad.any() for parameter in field.parameters())
