import math

import pytest
import torch

from jobs.occupancy_flow import Waypoints
from jobs.occupancy_flow.loss import WARP_EPS, LossParams, scene_losses

SHAPE = (2, 16, 24)


def moving_box(width=4):
    """One scene: a box of 3 x `width` cells that moves 6 columns right and 2 rows down at each waypoint."""
    boxes = torch.zeros(1, 3, *SHAPE[1:])
    for step in range(3):
        boxes[0, step, 2 * step : 2 * step + 3, 6 * step : 6 * step + width] = 1
    observed = boxes[:, 1:]
    flow = observed[..., None] * torch.tensor([-6.0, -2.0])
    return Waypoints(observed, torch.zeros_like(observed), flow, boxes[:, :-1])


def empty():
    return Waypoints(*map(torch.zeros_like, moving_box()))


def sure_of(truth):
    return 60 * torch.stack([truth.observed, truth.occluded], -1) - 30


def losses(logits, flow, truth, **params):
    return {name: value.item() for name, value in scene_losses(logits, flow, truth, LossParams(**params)).items()}


def test_a_perfect_prediction_costs_nothing():
    truth = moving_box()
    assert list(losses(sure_of(truth), truth.flow, truth).values()) == pytest.approx([0] * 4, abs=1e-4)


def test_the_terms_of_an_undecided_prediction():
    truth, zeros = moving_box(), torch.zeros(1, *SHAPE, 2)
    # Standing still, the box is wrong with certainty both where it was and where it is.
    warp = 1000 * 2 * 12 / (16 * 24) * math.log(1 + 1 / WARP_EPS)
    expected = {"observed": 1000 * math.log(2), "occluded": 1000 * math.log(2), "flow": 2 * (6 + 2), "warp": warp}
    assert losses(zeros, zeros, truth) == pytest.approx(expected, rel=1e-4)


def test_the_warp_loss_is_far_lower_for_true_flow_than_for_zero_flow():
    truth = moving_box()
    logits = sure_of(truth) / 10
    assert losses(logits, truth.flow, truth)["warp"] < losses(logits, 0 * truth.flow, truth)["warp"] / 20


def test_the_warp_loss_trains_both_occupancy_and_flow():
    truth = moving_box()
    logits, flow = torch.full((1, *SHAPE, 2), -2.0, requires_grad=True), (truth.flow + 0.5).requires_grad_()
    scene_losses(logits, flow, truth, LossParams())["warp"].backward()
    box = truth.observed.bool()
    assert (logits.grad[box] < 0).all()
    assert (flow.grad[box].sum(0) > 0).all()


@pytest.mark.parametrize("focal", [False, True])
@pytest.mark.parametrize("logit", [-100.0, 0.0, 100.0])
@pytest.mark.parametrize("truth", [empty(), moving_box()], ids=["empty", "box"])
def test_losses_and_gradients_stay_finite(truth, logit, focal):
    logits, flow = torch.full((1, *SHAPE, 2), logit, requires_grad=True), torch.zeros(1, *SHAPE, 2, requires_grad=True)
    total = sum(scene_losses(logits, flow, truth, LossParams(focal=focal)).values())
    total.backward()
    assert all(tensor.isfinite().all() for tensor in (total, logits.grad, flow.grad))


def test_empty_waypoints_do_not_dilute_the_flow_terms():
    truth, zeros = moving_box(), torch.zeros(1, *SHAPE, 2)
    longer = Waypoints(*(torch.cat(pair, 1) for pair in zip(truth, empty(), strict=True)))
    assert losses(zeros.repeat(1, 2, 1, 1, 1), 0 * longer.flow, longer) == pytest.approx(losses(zeros, zeros, truth))


def test_a_scenes_loss_does_not_depend_on_its_batch():
    scenes = [moving_box(2), empty(), moving_box(5)]
    logits, flow = torch.randn(2, 3, *SHAPE, 2, generator=torch.Generator().manual_seed(0))
    together = scene_losses(logits, flow, Waypoints(*map(torch.cat, zip(*scenes, strict=True))), LossParams())
    for index, scene in enumerate(scenes):
        alone = losses(logits[index, None], flow[index, None], scene)
        assert {name: value[index].item() for name, value in together.items()} == pytest.approx(alone)


def test_the_focal_term_is_added_to_the_three_cross_entropies():
    truth, zeros = moving_box(), torch.zeros(1, *SHAPE, 2)
    plain, focal = losses(zeros, zeros, truth), losses(zeros, zeros, truth, focal=True)
    share = 12 / (16 * 24)
    factors = {
        "observed": 1 + (0.25 * share + 0.75 * (1 - share)) / 4,
        "occluded": 1 + 0.75 / 4,
        "flow": 1,
        "warp": 1.5,
    }
    assert focal == pytest.approx({name: factor * plain[name] for name, factor in factors.items()})


@pytest.mark.parametrize("term", ["observed", "occluded", "flow", "warp", "auxiliary"])
def test_each_term_can_be_weighted_by_waypoint(term):
    truth, noise = moving_box(), torch.Generator().manual_seed(0)
    (logits, flow), own = torch.randn(2, 1, *SHAPE, 2, generator=noise), torch.tensor([[1.0, 7.0]])

    def loss(weight, waypoints=slice(None)):
        cut = Waypoints(*(grid[:, waypoints] for grid in truth))
        params = LossParams(**{term: weight})
        return scene_losses(logits[:, waypoints], flow[:, waypoints], cut, params, None, own[:, waypoints])[term].item()

    assert loss((2.0, 5.0)) == pytest.approx((loss(2.0, slice(1)) + loss(5.0, slice(1, 2))) / 2)
    assert loss((3.0, 3.0)) == pytest.approx(loss(3.0))
    assert loss(0.0) == 0 < loss(1.0)


def test_a_waypoint_that_was_not_recorded_teaches_nothing():
    truth = Waypoints(*(torch.cat(pair, 1) for pair in zip(moving_box(), empty(), strict=True)))
    logits, flow = (torch.zeros(1, 4, *SHAPE[1:], 2, requires_grad=True) for _ in range(2))
    own, known = torch.ones(1, 4, requires_grad=True), torch.tensor([[True, True, False, False]])
    sum(scene_losses(logits, flow, truth, LossParams(), known, own).values()).backward()
    for tensor in (logits, flow, own):
        assert tensor.grad.reshape(4, -1).any(1).tolist() == known[0].tolist()
