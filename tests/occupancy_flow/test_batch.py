import pytest
import torch
from torch.utils.data import default_collate

from jobs.occupancy_flow import ground_truth
from jobs.occupancy_flow.batch import expand
from jobs.occupancy_flow.raster.sample import make_sample
from tests.occupancy_flow.helpers import SMALL, scene, without_future


@pytest.fixture(scope="module")
def compact():
    batch = default_collate([make_sample(scene(number), SMALL) for number in range(2)])
    return {key: value for key, value in batch.items() if key != "scenario_id"}


def test_an_expanded_batch_holds_the_official_truth_on_an_odd_grid(compact):
    batch = expand(compact)
    shapes = [(2, 2, 11, 72, 54), (2, 2, 72, 54), (2, 3, 36, 27), (2, 64, 11, 8), (2, 64, 11)]
    assert [tuple(tensor.shape) for tensor in batch[:5]] == shapes
    assert 0.5 < batch.map.max() <= 1
    for grids, expected in zip(batch.truth, ground_truth(scene(1), SMALL), strict=True):
        assert torch.equal(grids[1], torch.from_numpy(expected))
    assert torch.equal(batch.present, batch.truth.flow_origin[:, 0])


def test_the_test_split_has_no_truth():
    assert expand(default_collate([make_sample(without_future(scene()), SMALL)])).truth is None


def test_expanding_reads_no_value_on_the_host(compact):
    batch = expand({key: value.to("meta") for key, value in compact.items()})  # Meta tensors have no values to read.
    assert batch.history.is_meta and batch.truth.observed.is_meta


@pytest.mark.slow
def test_expanding_has_no_graph_break(compact):
    torch.testing.assert_close(torch.compile(expand, fullgraph=True, backend="eager")(compact), expand(compact))
