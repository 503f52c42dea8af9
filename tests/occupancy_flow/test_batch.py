import pytest
import torch
from torch.utils.data import default_collate

from jobs.occupancy_flow import ground_truth
from jobs.occupancy_flow.batch import ARGUMENTS, expand, expand_argument, expand_truth
from jobs.occupancy_flow.raster.sample import INPUTS, make_sample
from tests.occupancy_flow.helpers import SMALL, scene


@pytest.fixture(scope="module")
def compact():
    batch = default_collate([make_sample(scene(number), SMALL, INPUTS) for number in range(2)])
    return {key: value for key, value in batch.items() if key != "scenario_id"}


def arguments(batch):
    return {name: expand_argument(batch, name, SMALL.grid_width_cells) for name in ARGUMENTS}


def test_an_expanded_batch_holds_the_official_truth_on_an_odd_grid(compact):
    truth = expand_truth(compact)
    for grids, expected in zip(truth, ground_truth(scene(1), SMALL), strict=True):
        assert torch.equal(grids[1], torch.from_numpy(expected))
    assert torch.equal(expand(compact).present, truth.flow_origin[:, 0])


def test_the_inputs_have_the_documented_shapes_and_types(compact):
    inputs = arguments(compact)
    grids = {
        "history": (2, 11, 72, 54),
        "flow": (2, 72, 54),
        "step_flow": (10, 2, 72, 54),
        "road_map": (3, 36, 27),
        "wide_map": (3, 72, 54),
    }
    tables = {
        "actors": (64, 11, 8),
        "agents": (128, 11, 10),
        "boxes": (128, 7),
        "lanes": (1024, 6),
        "lights": (32, 11, 5),
        "stop_signs": (16, 2),
    }
    expected = {name: (shape, torch.float32) for name, shape in (grids | tables).items()}
    expected |= {f"{name}_valid": (shape[:-1], torch.bool) for name, shape in tables.items()}
    assert {name: (tensor.shape[1:], tensor.dtype) for name, tensor in inputs.items()} == expected
    assert 0.5 < inputs["road_map"].max() <= 1
    assert not any(inputs[name][~inputs[f"{name}_valid"]].any() for name in tables)


def test_expanding_reads_no_value_on_the_host(compact):
    batch = {key: value.to("meta") for key, value in compact.items()}  # Meta tensors have no values to read.
    assert all(tensor.is_meta for tensor in [*arguments(batch).values(), *expand_truth(batch)])
