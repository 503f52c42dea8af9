"""`--samples`, and all that is refused before the queue."""

import math
import os
from collections import Counter

import pytest
from typer.testing import CliRunner

from launcher import UserError
from launcher.actions import launching
from launcher.actions.running import plan_run
from launcher.cli import app
from launcher.config.layers import Flags
from launcher.config.overrides import parse_sweep
from launcher.runs.finding import find_runs

SPACE = ["lr=loguniform(1e-5, 1e-1)", "drop=uniform(0,0.5)", "depth=randint(1,4)", "act=relu,gelu"]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def points(space, samples):
    return [tuple(each.layer.get((each.key,)) for each in run) for run in parse_sweep(space, samples)]


def test_samples_cover_each_axis_evenly_and_more_of_them_only_add():
    rates, drops, depths, acts = zip(*(drawn := points(SPACE, 64)), strict=True)
    assert Counter(math.floor(math.log10(rate)) for rate in rates) == dict.fromkeys(range(-5, -1), 16)
    assert Counter(int(drop * 16) for drop in drops) == dict.fromkeys(range(8), 8)
    assert Counter(depths) == dict.fromkeys(range(1, 5), 16) and Counter(acts) == {"relu": 32, "gelu": 32}
    assert points(SPACE, 27) == drawn[:27]


@pytest.mark.parametrize(
    ("word", "count", "low", "high"),
    [
        ("a=randint(-2,7)", 10, -2, 7),
        ("a=lograndint(1,16)", 16, 1, 16),
        ("a=uniform(0.99990,0.99999)", 500, 0.9999, 0.99999),
    ],
)
def test_no_sample_comes_twice_or_lies_outside_its_bounds(word, count, low, high):
    values = {value for (value,) in points([word], count)}
    assert len(values) == count and low <= min(values) and max(values) <= high


def test_a_value_that_only_looks_like_a_call_stays_a_value():
    assert points(["crop=Resize(224),Resize(256)"], None) == [("Resize(224)",), ("Resize(256)",)]
    assert points(["init='uniform(0,1)'"], None) == [("uniform(0,1)",)]


def test_a_larger_samples_adds_runs_with_the_code_that_the_sweep_has(tmp_path):
    def plan(samples, *more):
        return plan_run(
            ["python", "train.py", "{lr}", *more], [], Flags(local=True), "sweep", SPACE[:1], samples=samples
        )

    (tmp_path / "train.py").write_text("first = 1")
    launching.create(plan(3))
    before = {run: run.identity() for run in find_runs("sweep")}
    (tmp_path / "train.py").write_text("second = 2")
    launching.create(plan(11))

    runs = find_runs("sweep")
    assert {run: run.identity() for run in runs[:3]} == before
    assert [(float(run.config().command.values["lr"]),) for run in runs] == points(SPACE[:1], 11)
    assert (runs[-1].code() / "train.py").read_text() == "first = 1"
    assert plan(11).runs == plan(2).runs == []
    with pytest.raises(UserError, match=r"holds another sweep.*command\.words"):
        plan(12, "--other")


def test_samples_that_cannot_be_queued_leave_their_sweep_as_it_was(tmp_path):
    def plan(samples, **flags):
        return plan_run(["true", "{lr}"], [], Flags(**flags), "sweep", SPACE[:1], samples=samples)

    launching.create(plan(2, local=True))
    before = sorted(os.listdir("sweep")), find_runs("sweep")
    with pytest.raises(UserError, match=r"SLURM|sbatch"):
        launching.submit_to_slurm(plan(4))
    assert [name for name in sorted(os.listdir("sweep")) if name != "slurm"] == before[0]
    assert find_runs("sweep") == before[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--sweep a=logunifrom(1,2) --samples 2", "Did you mean 'loguniform'"),
        ("--sweep a=normal(0,1)", "no distribution 'normal'"),
        ("--sweep a=loguniform(0,1) --samples 2", "above 0.*use uniform"),
        ("--sweep a=uniform(2,1) --samples 2", "Swap them"),
        ("--sweep a=uniform(0,inf) --samples 2", "finite bounds"),
        ("--sweep a=uniform(nan,1) --samples 2", "finite bounds"),
        ("--sweep a=uniform(1) --samples 2", r"uniform\(LOW,HIGH\)"),
        ("--sweep a=uniform(1,2 --samples 2", r"uniform\(LOW,HIGH\)"),
        ("--sweep a=0,uniform(1,2) --samples 2", "one distribution"),
        ("--sweep a=randint(0.5,2) --samples 2", "whole numbers, or use uniform"),
        ("--sweep a=uniform(0,1)", "Add --samples"),
        ("--sweep a=1,2 --samples 2", "no --sweep has one"),
        ("--samples 2", "no --sweep has one"),
        ("--sweep a=uniform(0,1) --samples 0", "from 1 to 10,000"),
        ("--sweep a=randint(1,3) --samples 4", "only 3 different runs"),
        ("--prune loss", "Add --sweep"),
        ("--sweep a=1,2 --prune height", "Give --min or --max"),
        ("--sweep a=1,2 --prune loss --max --min", "Give one of them"),
        ("--sweep a=1,2 --prune x --max checkpoint.best=x checkpoint.best_mode=min", "Change one"),
        ("--sweep a=1,2 --max", "Add --prune"),
        ("--pack 2", "Add --sweep"),
        ("--sweep a=1,2 --pack 0", "1 or more"),
        ("--sweep a=1,2 --pack 3 --gpus 8", "Use --pack 2 or 4, or --gpus 3"),
        ("--sweep a=1,2 --pack 2 --nodes 2", "one node"),
        ("--sweep a=1,2 --pack 2 --gpus 2 --local", "CUDA_VISIBLE_DEVICES is '3'"),
        ("--sweep a=1,2 notify.command={best}/tell", "Add --after"),
    ],
)
def test_bad_input_is_refused_with_its_fix_and_leaves_nothing(options, message, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    with pytest.raises(UserError, match=message):
        CliRunner().invoke(app, ["run", *options.split(), "--", "true", "{a}"], catch_exceptions=False)
    assert os.listdir() == []


@pytest.mark.parametrize(
    ("gpus", "own", "requests"),
    [(8, 2, [(8, 32), (2, 8)]), (2, 1, [(2, 16), (1, 4)]), (1, 1, [(1, 16), (1, 4)])],
)
def test_a_pack_asks_for_what_its_runs_need_and_each_stores_its_share(gpus, own, requests):
    plan = plan_run(["true", "{a}"], ["resources.pack=4"], Flags(gpus=gpus), None, ["a=1,2,3,4,5,6,7,8,9"])
    assert {planned.config.resources.gpus for planned in plan.runs} == {own}
    full, rest = scripts = launching.scripts(plan)
    assert "--array=0-1%" in full and "--array" not in rest
    for script, (gpus, cpus) in zip(scripts, requests, strict=True):
        assert f"--gpus-per-node={gpus}\n" in script and f"--cpus-per-task={cpus // own}\n" in script


def test_planning_a_sweep_imports_no_torch(cli):
    words = ["--sweep", SPACE[0], "--samples", 4, "--prune", "loss", "--pack", 2, "--", "true", "{lr}"]
    done = cli("run", "--dry-run", *words, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "scipy" in imported and "torch" not in imported
    assert "keeps the third with the lowest loss" in done.stdout
