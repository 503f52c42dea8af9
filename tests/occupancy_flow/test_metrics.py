import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

from jobs.occupancy_flow import OccupancyFlowMetric, Waypoints, ground_truth, score
from jobs.occupancy_flow.batch import expand_truth
from jobs.occupancy_flow.metrics import METRICS, scene_scores, warp, waypoint_scores
from jobs.occupancy_flow.raster.sample import make_sample
from launcher import UserError
from tests.occupancy_flow.helpers import SMALL, scene


def batch_of_three():
    """A truth in which only the first scene has occluded vehicles, and a noisy prediction."""
    truth = expand_truth(default_collate([make_sample(scene(number), SMALL) for number in range(3)]))
    truth.occluded[0, :, 0, 0], truth.occluded[1:] = 1, 0
    noise = torch.Generator().manual_seed(0)
    return truth, Waypoints(*(0.4 * grid + 0.6 * torch.rand(grid.shape, generator=noise) for grid in truth[:3]))


def select(grids, which):
    return Waypoints(*(grid[which] for grid in grids if grid is not None))


def moved(grids, device):
    return Waypoints(*(grid.to(device) for grid in grids if grid is not None))


def test_the_metric_is_the_mean_over_the_scenes_that_count_however_they_are_batched():
    truth, prediction = batch_of_three()
    scores = [score(select(truth, number), select(prediction, number)) for number in range(3)]
    expected = {name: np.mean([s[name] for s in (scores[:1] if "occluded" in name else scores)]) for name in METRICS}
    for batches in ([slice(3)], [slice(1), slice(1, 3)]):
        metric = OccupancyFlowMetric()
        for batch in batches:
            metric.update(select(truth, batch), select(prediction, batch))
        assert {name: value.item() for name, value in metric.compute().items()} == pytest.approx(expected)


def test_scoring_leaves_its_inputs_alone():
    grids, untouched = batch_of_three(), batch_of_three()
    waypoint_scores(*grids)
    torch.testing.assert_close(grids, untouched, rtol=0, atol=0)


def test_half_precision_and_autocast_do_not_change_the_arithmetic():
    truth, prediction = batch_of_three()
    rounded = moved(prediction, torch.bfloat16)
    with torch.autocast("cpu"):
        values, _ = waypoint_scores(truth, rounded)
    assert torch.equal(values, waypoint_scores(truth, moved(rounded, torch.float32))[0])


def test_scoring_reads_no_value_on_the_host():
    means, _ = scene_scores(*waypoint_scores(*(moved(grids, "meta") for grids in batch_of_three())))
    assert means.is_meta and means.shape == (3, 7)


def test_a_diverged_model_shows_as_nan_instead_of_a_crash():
    truth, prediction = batch_of_three()
    values, _ = waypoint_scores(truth, Waypoints(*(grid * torch.nan for grid in prediction[:3])))
    assert values[0].isnan().all()


@pytest.mark.gpu
def test_on_cuda_the_metric_equals_the_cpus_and_never_waits_for_the_device():
    truth, prediction = batch_of_three()
    on_cpu, on_gpu = OccupancyFlowMetric(), OccupancyFlowMetric().cuda()
    on_cpu.update(truth, prediction)
    compact = default_collate([make_sample(scene(), SMALL)])
    compact = {key: value.cuda() for key, value in compact.items() if key != "scenario_id"}
    truth, prediction = moved(truth, "cuda"), moved(prediction, "cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        expand_truth(compact)
        on_gpu.update(truth, prediction)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(on_gpu.compute(), on_cpu.compute(), check_device=False, atol=1e-5, rtol=0)


def test_warp_and_its_gradient_equal_grid_samples():
    noise = torch.Generator().manual_seed(0)
    origin = torch.rand(2, 5, 7, generator=noise)
    flow = (4 * torch.randn(2, 5, 7, 2, generator=noise)).requires_grad_()
    cells = torch.stack(torch.meshgrid(torch.arange(7), torch.arange(5), indexing="xy"), dim=-1)
    grid = (2 * (cells + flow) + 1) / torch.tensor([7, 5]) - 1
    ours, theirs = warp(origin, flow), torch.nn.functional.grid_sample(origin[:, None], grid, align_corners=False)[:, 0]
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(result.sum(), flow) for result in (ours, theirs)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda grids: grids._replace(observed=grids.observed[..., None]), r"observed has the shape \[3, 36, 27, 1\]"),
        (lambda grids: grids._replace(occluded=grids.occluded * 9 - 4), "not logits"),
        (lambda grids: grids._replace(flow=grids.flow + np.inf), "flow holds NaN or infinity"),
    ],
)
def test_score_refuses_what_is_not_a_prediction(change, message):
    truth = ground_truth(scene(), SMALL)
    with pytest.raises(UserError, match=message):
        score(truth, change(truth))


def test_score_notices_swapped_arguments():
    truth = ground_truth(scene(), SMALL)
    with pytest.raises(UserError, match="pass it first"):
        score(Waypoints(*truth[:3]), truth)
