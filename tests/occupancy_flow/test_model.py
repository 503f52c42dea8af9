import pydantic
import pytest
import torch

from jobs.occupancy_flow.models.strajnet import STrajNet
from jobs.occupancy_flow.models.strajnet.settings import ModelParams
from jobs.occupancy_flow.task import TaskConfig

TINY = {"width": 8, "heads": (1, 2, 2), "window": 4, "actor_width": 4, "cross_width": 6, "decoder_widths": (8, 8, 4, 4)}


def build(grid=(32, 32), steps=3, waypoints=2, **changes):
    """A tiny model in eval mode, and inputs for two scenes with some steps and actors missing."""
    torch.manual_seed(0)
    task = TaskConfig(steps - 1, waypoints, waypoints, grid_height_cells=grid[0], grid_width_cells=grid[1])
    model = STrajNet(ModelParams(**TINY | changes), task).eval()
    large = (2 * grid[0], 2 * grid[1])
    valid = (torch.rand(2, 64, steps) < 0.7) & (torch.arange(64) % 4 != 3)[:, None]
    valid[:, 0] = True
    kinds = torch.eye(3)[torch.randint(3, (2, 64, 1))].expand(-1, -1, steps, -1)
    return model, {
        "history": (torch.rand(2, 2, steps, *large) < 0.1).float(),
        "flow": torch.randn(2, 2, *large),
        "road_map": torch.rand(2, 3, *grid),
        "actors": torch.cat([10 * torch.randn(2, 64, steps, 5), kinds], -1),
        "actors_valid": valid,
    }


def predict(model, inputs):
    with torch.no_grad():
        return torch.cat(model(**inputs), -1)


def test_the_default_sizes_are_the_published_ones():
    model = STrajNet(ModelParams(pedestrians_and_cyclists=False), TaskConfig())
    assert {name: sum(p.numel() for p in part.parameters()) for name, part in model.named_children()} == {
        "encoder": 5_368_080,
        "flow_attention": 767_336,
        "trajectories": 2_055_424,
        "cross_attention": 3_403_776,
        "decoder": 1_683_172,
    }


@pytest.mark.parametrize(("grid", "steps", "waypoints"), [((32, 96), 1, 1), ((64, 32), 4, 5)])
def test_any_grid_history_and_number_of_waypoints(grid, steps, waypoints):
    result = predict(*build(grid, steps, waypoints, window=8, depths=(1, 2, 3)))
    assert result.shape == (2, waypoints, *grid, 4)
    assert result.isfinite().all()


@pytest.mark.parametrize("flow_attention", [True, False])
@pytest.mark.parametrize("name", ["history", "flow", "road_map", "actors"])
def test_each_input_changes_every_waypoint_of_its_own_scene_only(name, flow_attention):
    model, inputs = build(flow_attention=flow_attention)
    before = predict(model, inputs)
    inputs[name][0] = 0
    change = (predict(model, inputs) - before).abs().amax((2, 3, 4))
    assert change[0].min() > 1e-3
    assert change[1].max() < 1e-6


@pytest.mark.parametrize("used", [True, False])
def test_pedestrians_and_cyclists_are_an_option(used):
    model, inputs = build(pedestrians_and_cyclists=used)
    before = predict(model, inputs)
    inputs["history"][:, 1] = 0
    assert torch.equal(predict(model, inputs), before) != used


def test_invalid_steps_and_actors_are_ignored():
    model, inputs = build()
    before = predict(model, inputs)
    inputs["actors"][~inputs["actors_valid"]] = torch.nan
    assert torch.equal(predict(model, inputs), before)


def test_padding_a_track_with_invalid_steps_changes_nothing():
    model, inputs = build()
    tracks, valid = inputs["actors"], inputs["actors_valid"]
    padded = model.trajectories(torch.cat([tracks, tracks], 2), torch.cat([valid, torch.zeros_like(valid)], 2))
    torch.testing.assert_close(padded, model.trajectories(tracks, valid))


def test_the_ego_counts_although_it_stands_at_zero():
    model, inputs = build()
    inputs["actors"][:, 0, -1, :2] = 0
    before = predict(model, inputs)
    inputs["actors"][:, 0, -1, 2] += 30
    assert not torch.equal(predict(model, inputs), before)


def test_the_decoder_stays_channels_last():
    model, inputs = build()
    layouts = []
    for head in (model.decoder.occupancy_head, model.decoder.flow_head):
        head.out.register_forward_pre_hook(lambda _, args: layouts.append(args[0].stride(1)))
    predict(model, inputs)
    assert set(layouts) == {1}


def test_heads_must_divide_the_width():
    with pytest.raises(pydantic.ValidationError, match="must divide"):
        ModelParams(width=32)
