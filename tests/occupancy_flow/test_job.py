import json
from dataclasses import replace

import numpy as np
import pydantic
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from jobs.occupancy_flow import OccupancyFlow, Waypoints, ground_truth, score
from jobs.occupancy_flow.job import VALIDATION_INPUTS
from jobs.occupancy_flow.metrics import METRICS
from jobs.occupancy_flow.raster.grids import Rasteriser
from jobs.occupancy_flow.raster.sample import make_sample
from jobs.occupancy_flow.raster.view import EgoView
from jobs.occupancy_flow.simulate import simulate_scene, write_scenes
from jobs.occupancy_flow.womd.scene import Lights, RoadGraph
from launcher import UserError
from launcher.config.files import load_config
from tests.occupancy_flow.test_model import TINY

TASK = (
    "grid_height_cells: 32 grid_width_cells: 64 sdc_y_in_grid: 24 sdc_x_in_grid: 32 pixels_per_meter: 0.5 "
    "num_waypoints: 2 num_future_steps: 20 agent_points_per_side_length: 6 agent_points_per_side_width: 3"
)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
ROLLOUT = {"name": "rollout", "vehicles": 12, "context_width": 16, "driver_width": 8, "refiner_width": 4}
each_model = pytest.mark.parametrize("model", [TINY, ROLLOUT | {"refiner_stride": 2}], ids=["strajnet", "rollout"])


def make_params(**params):
    return OccupancyFlow.Params.model_validate_json(json.dumps({"task": TASK, "model": TINY} | params, default=str))


def make_job(**params):
    torch.manual_seed(0)
    return OccupancyFlow(make_params(**params))


def make_batch(job, scenes, device="cpu"):
    batch = job.collate([make_sample(scene, job.config, [*job.inputs, *VALIDATION_INPUTS]) for scene in scenes])
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), batch)


def backward(job, batch):
    job.zero_grad()
    sum(job(batch).losses.values()).backward()
    return {name: parameter.grad for name, parameter in job.named_parameters()}


def evaluate(job, batches):
    evaluator = job.eval().evaluator("scenes").to(next(job.parameters()).device)
    with torch.no_grad():
        for batch in batches:
            evaluator.update(batch, job(batch))
    return tree_map_only(torch.Tensor, float, evaluator.compute())


@pytest.fixture(scope="module")
def scenes():
    """Three junctions with traffic lights."""
    return [scene for scene in map(simulate_scene, range(8)) if len(scene.lights.state)][:3]


@pytest.mark.parametrize("changes", [{}, {"flow_attention": False, "pedestrians_and_cyclists": False}])
def test_every_parameter_gets_a_gradient(scenes, changes):
    job = make_job(model=TINY | changes | {"drop_path": 0.0})
    gradients = backward(job, make_batch(job, scenes))
    assert [name for name, gradient in gradients.items() if gradient is None or not gradient.any()] == []


def without_map(scene):
    return replace(scene, road=RoadGraph(*(field[:0] for field in scene.road)))


def with_other_lights(scene):
    return replace(scene, lights=Lights(scene.lights.xy, np.where(scene.lights.state == 6, 4, 6)))


def with_other_velocities(scene):
    """Only the trajectory encoder reads these."""
    return replace(scene, tracks=scene.tracks._replace(velocity_x=scene.tracks.velocity_x + 10))


def without_pedestrians(scene):
    return replace(scene, agent_types=np.where(scene.agent_types == 1, 1, 0))


@pytest.mark.parametrize("change", [without_map, with_other_lights, with_other_velocities, without_pedestrians])
def test_all_of_a_scene_reaches_the_prediction(scenes, change):
    job = make_job().eval()
    before, after = (job.predict(make_batch(job, [scene])) for scene in (scenes[0], change(scenes[0])))
    assert (after.observed.logit() - before.observed.logit()).abs().max() > 1e-4
    assert (after.flow - before.flow).abs().max() > 1e-4


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("focal", [False, True])
@each_model
def test_an_empty_scene_gives_a_finite_loss_and_gradients(scenes, model, focal, device):
    job = make_job(model=model, loss={"focal": focal}).to(device)
    batch = tree_map_only(torch.Tensor, torch.zeros_like, make_batch(job, scenes[:1], device))
    assert all(loss.isfinite() for loss in job(batch).losses.values())
    assert all(gradient.isfinite().all() for gradient in backward(job, batch).values())


@each_model
def test_gradients_do_not_depend_on_how_a_batch_is_split(scenes, model):
    job = make_job(model=model).eval()
    whole = backward(job, make_batch(job, scenes))
    parts = [backward(job, make_batch(job, [scene])) for scene in scenes]
    mean = {name: sum(part[name] for part in parts) / len(parts) for name in whole}
    torch.testing.assert_close(mean, whole, rtol=1e-3, atol=1e-3)


@each_model
def test_predict_needs_no_truth(scenes, model):
    job = make_job(model=model).eval()
    batch = make_batch(job, scenes)
    prediction = job.predict({key: value for key, value in batch.items() if not key.startswith("true_")})
    torch.testing.assert_close(prediction[:3], job(batch).predictions[:3])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("batch_size", [1, 2, 3])
def test_the_evaluator_gives_the_mean_score_beside_copying_the_present(scenes, batch_size, device):
    job = make_job().eval().to(device)
    result = evaluate(job, [make_batch(job, scenes[i : i + batch_size], device) for i in range(0, 3, batch_size)])

    def predicted(scene):
        return Waypoints(*(grid[0] for grid in job.predict(make_batch(job, [scene], device))[:3]))

    def copied(scene):
        present = Rasteriser(EgoView(scene, job.config).tracks, job.config).occupancy(scene.agent_types == 1, [10])
        return Waypoints(np.stack([present] * 2), np.zeros((2, 32, 64)), np.zeros((2, 32, 64, 2)))

    for reported, predict in ((result.pop("baseline"), copied), (result, predicted)):
        assert tuple(reported)[:7] == METRICS
        scores = [score(ground_truth(scene, TASK), predict(scene)) for scene in scenes]
        for name in ("vehicles_observed_auc", "vehicles_flow_epe", "vehicles_flow_warped_occupancy_iou"):
            assert reported[name] == pytest.approx(np.mean([each[name] for each in scores]), abs=1e-3)


@pytest.mark.parametrize("count", [1, 3])
def test_previews_are_named_after_their_scenes(scenes, count):
    job = make_job().eval()
    batch = make_batch(job, scenes[:count])
    pictures = job.preview(batch, job(batch))
    assert list(pictures) == [scene.scenario_id for scene in scenes[: min(count, 2)]]
    assert all(picture.dtype == np.uint8 and picture.shape[2] == 3 for picture in pictures.values())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@each_model
def test_under_autocast_the_losses_are_float32_and_close(scenes, model, dtype, device):
    job = make_job(model=model).eval().to(device)
    batch = make_batch(job, scenes[:1], device)
    with torch.autocast(device, dtype):
        output = job(batch)
    torch.testing.assert_close(output.losses, job(batch).losses, rtol=0.02, atol=0)
    assert output.predictions.observed.dtype == output.predictions.flow.dtype == torch.float32
    sum(output.losses.values()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in job.parameters())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("device", "backend"),
    [("cpu", "eager"), pytest.param("cuda", "inductor", marks=[pytest.mark.gpu, pytest.mark.real_gpu("Triton")])],
)
@pytest.mark.parametrize(("model", "training"), [(TINY, True), (ROLLOUT, False)], ids=["strajnet", "rollout"])
def test_the_forward_pass_compiles_as_one_graph(scenes, model, training, device, backend):
    job = make_job(model=model, loss={"focal": True, "flow": [1, 2]}).train(training).to(device)
    batch = make_batch(job, scenes, device)
    compiled = torch.compile(job, fullgraph=True, backend=backend)
    torch.testing.assert_close(compiled(batch).losses, job(batch).losses, rtol=0.1 if training else 1e-3, atol=0)
    with torch.compiler.set_stance("fail_on_recompile"):
        sum(compiled(make_batch(job, scenes[::-1], device)).losses.values()).backward()


class Operations(TorchDispatchMode):
    """Records the name of each operation, and the devices of the arrays that it reads."""

    def __init__(self):
        super().__init__()
        self.names, self.devices = set(), set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.add(func.__name__)
        self.devices |= {
            x.device.type for x in tree_leaves(args) if isinstance(x, torch.Tensor) and x.dim() and x.numel()
        }
        return func(*args, **kwargs or {})


@each_model
def test_a_step_never_waits_for_the_device_and_avoids_grid_sample(scenes, model):
    # Meta tensors hold no values, so reading one on the host raises.
    job = make_job(model=model, loss={"focal": True}).to("meta")
    batch = make_batch(job, scenes, "meta")
    with Operations() as operations:
        backward(job, batch)
    assert operations.devices == {"meta"}
    assert "convolution_backward.default" in operations.names
    assert [name for name in operations.names if name.startswith(("grid_sampler", "upsample"))] == []


@pytest.mark.gpu
@each_model
def test_a_step_on_cuda_has_no_host_sync(scenes, model):
    job = make_job(model=model).cuda()
    batch = make_batch(job, scenes, "cuda")
    expected = set(backward(job, batch))
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert set(backward(job, batch)) == expected
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("device", DEVICES)
@each_model
def test_gradients_repeat_bit_for_bit_in_deterministic_mode(scenes, model, device, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    try:
        jobs = (make_job(model=model).to(device) for _ in range(2))
        torch.testing.assert_close(*(backward(job, make_batch(job, scenes, device)) for job in jobs), rtol=0, atol=0)
    finally:
        torch.use_deterministic_algorithms(False)


def ids(dataset):
    return [dataset[index]["scenario_id"] for index in range(len(dataset))]


def test_simulated_validation_scenes_are_unseen():
    job = make_job(simulated={"train": 3, "val": 2})
    assert job.check_data(job.params) == 3
    assert len({*ids(job.train_data()), *ids(job.val_data()["scenes"])}) == 5


def test_given_data_replaces_the_simulation(scenes, tmp_path):
    path, listed = write_scenes(tmp_path / "a.tfrecord", scenes), tmp_path / "ids.txt"
    listed.write_text(scenes[1].scenario_id)
    job = make_job(train=[path], val=path, val_ids=listed, simulated={"train": 5, "val": 5})
    assert ids(job.train_data()) == [scene.scenario_id for scene in scenes]
    assert ids(job.val_data()["scenes"]) == [scenes[1].scenario_id]
    assert make_job(train=path, simulated={"train": 5, "val": 5}).val_data() == {}


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({}, "Add params.train=PATH"),
        ({"train": "/missing"}, "No data is at /missing"),
        ({"val": "/missing", "simulated": {"train": 1, "val": 1}}, "No data is at /missing"),
        ({"val_ids": "ids.txt"}, "params.val, which is not set"),
    ],
)
def test_missing_data_is_found_before_submission(params, message):
    with pytest.raises(UserError, match=message):
        OccupancyFlow.check_data(make_params(**params))


def test_a_grid_that_the_model_cannot_halve_is_refused():
    with pytest.raises(pydantic.ValidationError, match=r"256 x 100 cells.*multiples of 32"):
        make_params(task="grid_width_cells: 100")


@pytest.mark.slow
@pytest.mark.long
def test_the_demo_model_overfits_a_real_scene(real_scene):
    params, steps = load_config("occupancy_flow/demo").values["params"], 150
    job = make_job(**params | {"task": params["task"] + " num_waypoints: 2 num_future_steps: 20"})
    batch = make_batch(job, [real_scene])
    optimizer = torch.optim.AdamW(job.parameters(), betas=(0.9, 0.99), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.006, steps, pct_start=0.15)
    for step in range(steps):
        gradients = backward(job, batch)
        assert step or all(gradient.any() for gradient in gradients.values())
        torch.nn.utils.clip_grad_norm_(job.parameters(), 100)
        optimizer.step()
        schedule.step()
    assert evaluate(job, [batch])["vehicles_observed_auc"] > 0.9
