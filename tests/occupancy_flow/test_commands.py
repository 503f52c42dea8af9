"""`predict` and `show` as users run them, on a run that `submit` trained."""

import builtins
import json
import os
import shutil
import subprocess
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
import torch
from PIL import Image

from jobs.occupancy_flow.challenge.predict import claim_device, predict
from jobs.occupancy_flow.challenge.submission import Method, read_predictions
from jobs.occupancy_flow.data.detect import open_source
from jobs.occupancy_flow.show import show
from jobs.occupancy_flow.simulate import write_scenes
from jobs.occupancy_flow.womd.protos import ChallengeSubmission
from launcher import UserError, load_job
from tests.occupancy_flow.helpers import corrupt, ids_of, occupancy_flow, scene, without_future, write_numbered


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Holds val/ and test/, with scenes 0 and 1 in one shard and scene 2 in the other."""
    home = tmp_path_factory.mktemp("home")
    for shard, numbers in enumerate([[0, 1], [2]]):
        write_numbered(home / "val" / f"v.tfrecord-0000{shard}-of-00002", numbers)
        write_scenes(home / "test" / f"t.tfrecord-0000{shard}-of-00002", [without_future(scene(n)) for n in numbers])
    return home


@pytest.fixture(scope="module")
def run(home):
    settings = ["params.train=val", "params.val=val", "train.steps=8", "train.batch_size=2", "train.workers=0"]
    submit = ["submit", "occupancy_flow/demo", *settings, "--local", "--procs", "1", "--run-dir", "runs/small"]
    subprocess.run([sys.executable, "-m", "launcher", *submit], cwd=home, check=True)
    run = home / "runs" / "small"
    (run / "code" / "jobs" / "occupancy_flow" / "challenge" / "predict.py").write_text("")  # As after an upgrade.
    return run


def shards_of(path):
    with tarfile.open(path) as archive:
        return [ChallengeSubmission.FromString(archive.extractfile(member).read()) for member in archive]


@pytest.mark.slow
def test_predictions_from_the_test_split_score_as_the_runs_own_validation(home, run):
    about = ["--account-name", "me@example.org", "--author", "A", "--author", "B", "--public-model", "Swin"]
    occupancy_flow("predict", "small", "test", "--out", "out/entry.tar.gz", "--workers", 1, *about, cwd=home)
    assert [path.name for path in (home / "out").iterdir()] == ["entry.tar.gz"]
    first, second = shards_of(home / "out" / "entry.tar.gz")
    assert [prediction.scenario_id for prediction in first.scenario_predictions] == ids_of([0, 1])
    assert (second.account_name, second.authors, second.uses_public_model_pretraining) == (
        "me@example.org",
        ["A", "B"],
        True,
    )

    task = load_job(run).config
    printed = occupancy_flow(
        "score", "out/entry.tar.gz", "val", "--task", task, "--workers", 1, "--json", cwd=home
    ).stdout
    logged = {
        key: value
        for line in (run / "metrics.jsonl").read_text().splitlines()
        for key, value in json.loads(line).items()
    }
    for name in ("vehicles_observed_iou", "vehicles_occluded_iou", "vehicles_flow_epe"):  # Least moved by rounding.
        assert json.loads(printed)["overall"][name] == pytest.approx(logged[f"val/scenes/{name}"], rel=0.03)


@pytest.mark.slow
def test_predict_writes_exactly_the_listed_scenes_or_nothing(home, run, tmp_path):
    def attempt(paths, ids=None):
        predict(str(run), open_source(paths), tmp_path / "out" / "entry.tar.gz", Method(), ids=ids, workers=1)

    with pytest.raises(UserError, match=r"1 missing \(abc\)"):
        attempt(home / "test", frozenset(["abc", *ids_of([1])]))
    with pytest.raises(UserError, match="3 repeated"):
        attempt([home / "test", home / "val"])
    with pytest.raises(UserError, match="record 1: corrupt data"):
        attempt(corrupt(write_numbered(tmp_path / "bad", [0, 1]), record=1))
    assert not list((tmp_path / "out").iterdir())
    attempt(home / "test", frozenset(ids_of([1])))
    assert [found.scenario_id for found in read_predictions(tmp_path / "out" / "entry.tar.gz")] == ids_of([1])


@pytest.mark.slow
def test_a_worker_loads_the_model_once_for_all_its_shards(home, run, tmp_path, monkeypatch):
    monkeypatch.setattr("jobs.occupancy_flow.challenge.predict.load_job", loading := Mock(wraps=load_job))
    assert predict(str(run), open_source(home / "test"), tmp_path / "entry.tar.gz", Method(), workers=1, gpus=0) == 3
    assert loading.call_count == 2  # the other is for the checks before any shard


@pytest.mark.slow
def test_predict_draws_and_predicts_with_the_runs_code(home, run, tmp_path, monkeypatch):
    monkeypatch.setattr(builtins, "__import__", builtins.__import__)
    old = shutil.copytree(run, tmp_path / "old")
    for name, function in (("data/raw.py", "RawRecords.sample"), ("job.py", "OccupancyFlow.predict")):
        note = f"open({str(tmp_path / function)!r}, 'w').close()"
        with (old / "code/jobs/occupancy_flow" / name).open("a") as file:
            print(f"{function} = lambda *arguments, real={function}: {note} or real(*arguments)", file=file)
    assert predict(str(old), open_source(home / "test"), tmp_path / "entry.tar.gz", Method(), workers=1, gpus=0) == 3
    assert (tmp_path / "RawRecords.sample").exists() and (tmp_path / "OccupancyFlow.predict").exists()


def test_workers_take_the_gpus_in_turn(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    with ThreadPoolExecutor(6) as workers:
        devices = workers.map(claim_device, [tmp_path] * 6, [3] * 6)
    assert sorted(devices) == ["cuda:0", "cuda:0", "cuda:1", "cuda:1", "cuda:2", "cuda:2"]


@pytest.mark.gpu
@pytest.mark.long
def test_workers_on_gpus_predict_every_scene(home, run, tmp_path):
    assert predict(str(run), open_source(home / "test"), tmp_path / "entry.tar.gz", Method(), workers=2) == 3
    assert [found.scenario_id for found in read_predictions(tmp_path / "entry.tar.gz")] == ids_of([0, 1, 2])


@pytest.mark.long
@pytest.mark.slurm
def test_an_array_predicts_what_this_machine_does(cluster, home, run, tmp_path):
    occupancy_flow(
        "predict",
        run,
        home / "test",
        "--out",
        "array.tar.gz",
        "--cluster",
        os.environ["LAUNCHER_CLUSTER"],
        cwd=tmp_path,
    )
    predict(str(run), open_source(home / "test"), tmp_path / "local.tar.gz", Method(), workers=1, gpus=0)
    assert shards_of(tmp_path / "array.tar.gz") == shards_of(tmp_path / "local.tar.gz")


@pytest.mark.slow
@pytest.mark.parametrize(("split", "rows"), [("val", 4), ("test", 2)])
def test_show_draws_the_prediction_under_the_truth(home, run, tmp_path, split, rows):
    with Image.open(show(open_source(home / split), 2, tmp_path / "scene.png", None, str(run))) as picture:
        assert picture.size == (8 * 260, rows * 260)


def test_show_finds_a_scene_by_number_or_id(home, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = open_source(home / "test")
    assert show(source, 2, None, None, None) == show(source, scene(2).scenario_id, None, None, None)
    assert [path.name for path in tmp_path.iterdir()] == [f"{scene(2).scenario_id}.png"]
    with pytest.raises(UserError, match="has no scene 3"):
        show(source, 3, None, None, None)


def test_bad_input_is_one_line_and_exit_code_2(tmp_path):
    (tmp_path / "empty.tfrecord").touch()
    result = occupancy_flow("prepare", "empty.tfrecord", "--out", "prepared", cwd=tmp_path, code=2)
    assert result.stderr.count("\n") == 1
    assert "empty.tfrecord, record 0: the file is empty" in result.stderr
    assert not (tmp_path / "prepared").exists()
