"""What Rollout knows of motion. test_job.py holds it to the same standards as STrajNet."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from jobs.occupancy_flow import Waypoints, ground_truth, score
from jobs.occupancy_flow.models.rollout.drawing import draw_boxes
from jobs.occupancy_flow.models.rollout.driver import Futures, LaneFinder, futures_loss
from jobs.occupancy_flow.task import TaskConfig
from launcher.config.files import load_config
from tests.occupancy_flow.helpers import straight_scene
from tests.occupancy_flow.test_job import backward, evaluate, make_batch, make_job

ALWAYS = range(91)
QUICK = load_config("occupancy_flow/quick").values["params"]


@pytest.mark.parametrize("stride", [1, 2])
def test_untrained_it_moves_vehicles_on_at_about_their_velocity(stride):
    job = make_job(**QUICK | {"model": {"name": "rollout", "refiner_stride": stride}}).eval()
    scene = straight_scene((1, 10, -25, 0, 8, ALWAYS), (1, 50, 20, -8, 0, ALWAYS))
    truth, prediction = ground_truth(scene, job.config), job.predict(make_batch(job, [scene]))
    first = score(Waypoints(*(grid[:1] for grid in truth)), Waypoints(*(grid[0, :1] for grid in prediction[:3])))
    assert first["vehicles_observed_auc"] > 0.9
    assert first["vehicles_flow_epe"] < 0.7  # of 6.4 cells


@pytest.mark.parametrize("yaw", [0, 0.6, 2.5])
def test_a_sharp_box_covers_the_cells_of_the_true_one(yaw):
    task, velocity = TaskConfig(), (0.001 * np.cos(yaw), 0.001 * np.sin(yaw))
    scene = straight_scene((1, 20, 9, *velocity, ALWAYS))
    truth = ground_truth(replace(scene, agent_types=np.array([2, 1])), task).observed[0] > 0
    box = ([[-9.0, 20]], [yaw + np.pi / 2], [[4.0, 2]], [[0.01, 0.01]], [1.0])
    drawn = draw_boxes(*(torch.tensor(values) for values in box), [], task)[0].numpy() > 0.5
    assert (drawn & truth).sum() > 0.9 * (drawn | truth).sum()


def test_at_a_fork_each_future_finds_the_lane_that_it_leans_to():
    # Three lanes from one point, which bend left, not at all and right; one that comes the other way; and padding.
    lanes = torch.tensor([[[0, 0, 1, 0, bend, 0] for bend in (1.5, 0, -1.5)] + [[0, 0, -1, 0, 0, 0], [0] * 6]])
    finder = LaneFinder(lanes, lanes.any(-1))
    position, facing = torch.tensor([0.0, -1]).expand(1, 3, 2), torch.tensor([1.0, 0]).expand(1, 3, 2)
    left, _, ahead, _, bend, _ = finder(position, facing, torch.tensor([[[1.0], [0], [-1]]]))[0].T
    assert (left > 0.3).all() and (ahead > 0.99).all()
    assert bend.tolist() == pytest.approx([1.5, 0, -1.5], abs=0.2)


def test_one_good_future_explains_a_track_and_a_lost_vehicle_has_no_position():
    def loss(ends, valid=True):
        position, zeros = torch.tensor(ends).view(1, 1, 2, 1, 2), torch.zeros(1, 1, 2, 1)
        futures = Futures(position, position, zeros, torch.ones_like(position), zeros - np.log(2), zeros)
        return futures_loss(futures, torch.tensor([[[[5.0, 0, 0]]]]), torch.tensor([[[valid]]])).item()

    assert loss([[5.0, 0], [50, 0]]) == pytest.approx(loss([[5.0, 0], [5, 0]]) + np.log(2))
    assert loss([[9.0, 0], [50, 0]]) > loss([[5.0, 0], [50, 0]]) + 2
    assert loss([[9.0, 0], [50, 0]], valid=False) == pytest.approx(np.log(2))


@pytest.mark.slow
def test_a_few_steps_on_real_scenes_beat_constant_velocity_on_others(womd):
    if not (womd / "scenes").is_dir():
        pytest.skip(f"{womd} has no scenes/train")
    train, unseen = sorted(womd.glob("scenes/train/*"))[:2]
    job = make_job(**QUICK | {"train": train, "val": unseen, "augment": None})
    train, unseen = ([data[n] for n in range(len(data))] for data in (job.train_data(), job.val_data()["scenes"]))
    optimizer = torch.optim.AdamW(job.parameters(), 0.002)
    for step in range(16):
        backward(job, job.collate(train[step % 4 :: 4]))
        optimizer.step()
    result = evaluate(job, [job.collate(unseen)])
    assert result["vehicles_observed_auc"] > result["constant_velocity"]["vehicles_observed_auc"] + 0.1
    assert result["vehicles_flow_epe"] < 0.8 * result["constant_velocity"]["vehicles_flow_epe"]
