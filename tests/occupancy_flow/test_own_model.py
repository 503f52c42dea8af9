"""Models as users bring them: the one in the docs, ones with mistakes, and ones written for the first release."""

import json
import re
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from jobs.occupancy_flow import OccupancyFlow
from jobs.occupancy_flow.batch import ARGUMENTS, expand
from jobs.occupancy_flow.challenge.predict import predict
from jobs.occupancy_flow.challenge.scoring import score_submission
from jobs.occupancy_flow.challenge.submission import Method
from jobs.occupancy_flow.data.detect import open_source
from jobs.occupancy_flow.data.prepare import prepare
from jobs.occupancy_flow.raster.sample import make_sample
from launcher import UserError, load_job
from launcher.config.files import load_config
from launcher.config.validation import validate
from tests.occupancy_flow.helpers import scene, write_numbered
from tests.occupancy_flow.test_commands import shards_of
from tests.occupancy_flow.test_job import evaluate, make_batch, make_job, make_params
from tests.support.manual import section

CHECKOUT = Path(__file__).parents[2]
PAGE = section("occupancy-flow.md", "Your own model")
EXAMPLE = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)[0]
RETURN = "return x[..., :2] - 4, x[..., 2:]"


def example(folder, old="", new=""):
    """The settings that name the docs' model, with a piece of its code replaced."""
    assert old in EXAMPLE
    (folder / "mine.py").write_text(EXAMPLE.replace(old, new).replace("# mine.py", "from pathlib import Path"))
    return {"name": f"{folder}/mine.py:Mine"}


@pytest.mark.slow
def test_the_model_in_the_docs_trains_and_predicts_from_the_runs_own_copy(cli, tmp_path):
    project, run = tmp_path / "project", tmp_path / "run"
    project.mkdir()
    example(project)
    data = write_numbered(tmp_path / "scenes.tfrecord", range(3))
    (project / "mine.yaml").write_text("extends: occupancy_flow/quick\nparams: {model: {name: 'mine.py:Mine'}}")
    settings = [f"params.train={data}", f"params.val={data}", "params.model.width=5", "train.steps=2"]
    cli("submit", "project/mine.yaml", *settings, "train.batch_size=2", "--local", "--procs", 1, "--run-dir", run)
    assert len(EventAccumulator(str(run / "tensorboard")).Reload().Tags()["images"]) == 2

    example(project, RETURN, "raise AssertionError")
    job = load_job(run)
    assert job.model.layers[0].out_channels == 5

    predict(str(run), open_source(data), tmp_path / "mine.tar.gz", Method(), workers=1)
    assert shards_of(tmp_path / "mine.tar.gz")[0].unique_method_name == "Mine"
    scores = score_submission(tmp_path / "mine.tar.gz", open_source(data), job.config, workers=1)
    logged = json.loads((run / "results.json").read_text())["val/scenes/vehicles_observed_iou"]
    assert scores["overall"]["vehicles_observed_iou"] == pytest.approx(logged, rel=0.05)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("Mine(Model)", "Mine(nn.Module)", "no subclass of jobs.occupancy_flow.Model called 'Mine'"),
        ("Params(Model.Params)", "Params", "Derive it from Model.Params"),
        ("self, history, road_map", "self, history, roads", "takes 'roads'.*road_map"),
        ("self, history, road_map", "self, history, *, road_map", "takes 'road_map'.*positional"),
        ("def forward", "def call", "has no forward"),
        ("    def __init__", "    grid_multiple = 5\n\n    def __init__", "multiples of 5"),
    ],
)
def test_a_mistake_in_the_class_is_named_with_the_config(tmp_path, old, new, message):
    with pytest.raises(ValueError, match=message):
        make_params(model=example(tmp_path, old, new))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"name": "rolout"}, "no model 'rolout'. Write strajnet, strajnet_small, rollout or"),
        ({"name": "/missing/mine.py:Mine"}, "no file /missing/mine.py"),
        ({"name": "missing.package:Mine"}, "no module 'missing.package'"),
        ({"name": "rollout", "future": 4}, "unknown key for Rollout. Did you mean 'futures'"),
        ("rollout", "set params.model.name"),
    ],
)
def test_a_mistake_in_the_settings_is_named(model, message):
    with pytest.raises(ValueError, match=message):
        make_params(model=model)


def from_config_file(folder, model, loss="{}"):
    """The params as `submit` reads them, from a file that is not in the working directory."""
    text = f"params:\n  loss: {loss}\n  model:\n    name: mine.py:Mine\n    {model}\n"
    (folder / "mine.yaml").write_text(text)
    return validate(OccupancyFlow.Params, load_config(str(folder / "mine.yaml")), ("params",))


def test_the_settings_of_a_model_at_a_relative_path_are_read_like_any_others(tmp_path):
    example(tmp_path, "\n\n    def __init__", "\n        table: Path | None = None\n\n    def __init__")
    assert from_config_file(tmp_path, "width: 1e1").model.width == 10
    assert from_config_file(tmp_path, "table: anchors.csv").model.table == tmp_path / "anchors.csv"
    with pytest.raises(UserError, match=r"mine.yaml.*5: params.model.widht: unknown key for Mine"):
        from_config_file(tmp_path, "widht: 3")
    with pytest.raises(UserError, match=r"params.loss.flow.1: -2 does not fit: .*greater than or equal to 0"):
        from_config_file(tmp_path, "", loss="{flow: [1, -2]}")


def test_a_sweep_over_two_files_of_one_name_is_refused(tmp_path):
    """A run's copy of the code could hold only one of them."""
    (tmp_path / "other").mkdir()
    _, second = (make_params(model=example(folder)) for folder in (tmp_path, tmp_path / "other"))
    with pytest.raises(UserError, match="have the same name"):
        OccupancyFlow.check_data(second)


def test_an_error_in_the_models_file_keeps_its_line(tmp_path):
    with pytest.raises(ImportError, match="ValueError: invalid literal") as caught:
        make_params(model=example(tmp_path, "# mine.py", "int('x')"))
    assert (caught.traceback[-1].path, caught.traceback[-1].lineno) == (tmp_path / "mine.py", 0)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("return x", r"returned \(1, 2, 32, 64, 4\)\. Return logits and flow, each of the shape \(1, 2, 32, 64, 2\)"),
        ("return x[..., :1], x[..., 2:]", r"returned \(1, 2, 32, 64, 1\)"),
        (f"{RETURN}, x", "Add auxiliary_loss"),
        (f"{RETURN}, x\n    def auxiliary_loss(self, x, truth): return x.mean()", r"shape \(\)\. Return \(1, 2\)"),
    ],
)
def test_a_result_of_the_wrong_shape_is_never_broadcast(tmp_path, code, message):
    job = make_job(model=example(tmp_path, RETURN, code))
    with pytest.raises(UserError, match=message):
        job(make_batch(job, [scene()]))


def test_a_loss_of_the_models_own_gets_the_truth_and_its_weight(tmp_path):
    code = f"{RETURN}, 3\n    def auxiliary_loss(self, extra, truth): return extra * truth['observed'].sum((2, 3))"
    job = make_job(model=example(tmp_path, RETURN, code), loss={"auxiliary": [0, 2]})
    batch = make_batch(job, [scene()])
    assert job(batch).losses["auxiliary"] == 3 * expand(batch).truth.observed[0, 1].sum() > 0


@pytest.mark.parametrize(
    ("params", "message"),
    [({"model": {"name": "rollout"}}, "without the inputs agents, lanes"), ({"augment": {"flip": 1}}, "augment=null")],
)
def test_prepared_scenes_are_refused_for_what_needs_the_records(tmp_path, params, message):
    prepare(open_source(write_numbered(tmp_path / "raw", [0])), tmp_path / "prepared", make_job().config, workers=1)
    with pytest.raises(UserError, match=message):
        OccupancyFlow.check_data(make_params(train=tmp_path / "prepared", **params))


def test_every_argument_is_documented():
    assert [name for name in ARGUMENTS if f"| `{name.removesuffix('_valid')}`" not in PAGE] == []


def test_the_settings_of_a_released_run_gain_no_key():
    """Or resuming it on today's code would be refused as a change."""
    stored = json.loads((CHECKOUT / "tests/formats/release-1/site/flow/config.json").read_text())["params"]
    assert OccupancyFlow.Params.model_validate_json(json.dumps(stored)).model_dump(mode="json") == stored


def test_a_job_with_its_own_network_and_samples_still_validates():
    class Still(torch.nn.Linear):
        def forward(self, past, past_flow, picture, tracks, seen):
            return (self.bias.expand(len(past), 2, *picture.shape[2:], 2),) * 2

    job = make_job()
    job.model = Still(1, 2)
    result = evaluate(job, [job.collate([make_sample(scene(), job.config)])])
    assert 0 < result["vehicles_observed_auc"] < result["baseline"]["vehicles_observed_auc"]
    assert "constant_velocity" not in result  # Its samples have no boxes to move.
