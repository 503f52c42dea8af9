import csv
import io
import json
import math
import shutil
import sys
from pathlib import Path

import pytest

from launcher import UserError
from launcher.actions.run_settings import differing, settings_of
from tests.support.results import curve, finished, resumed, scripted, with_rate


@pytest.fixture
def compare(command):
    return lambda *words: json.loads(command("compare", *words, "--json"))


def names(records):
    return [Path(record["run"]).name for record in records]


def test_runs_come_best_first_with_what_differs_and_what_they_cost(tmp_path, command, compare):
    best = {"checkpoint": {"best": "val/a/fit", "best_mode": "max"}}
    finished(tmp_path / "runs/a", curve("val/a/fit", [1, 3, 3, 2]), **with_rate(0.1), **best)
    finished(tmp_path / "runs/b", curve("val/a/fit", [None, None]), **with_rate(9.0), **best)
    more = {"train": {"order": "fixed"}, "resources": {"nodes": 2, "gpus": 4}}
    finished(tmp_path / "runs/c", curve("val/a/fit", [4, None, 2]), hours=2, **with_rate(0.1), **best, **more)
    c, a, b = records = compare("a", "b", "c", "runs/a")
    assert names(records) == ["c", "a", "b"]
    assert [(each["best"], each["best_step"], each["last"]) for each in records] == [
        (4, 10, 2),
        (3, 20, 2),
        (None,) * 3,
    ]
    assert a["settings"] == {
        "optimizers.default.lr": 0.1,
        "train.order": "shuffled",
        "resources.nodes": 1,
        "resources.gpus": None,
    }
    assert (c["seconds"], c["gpu_hours"], a["gpu_hours"], a["rank_hours"], b["state"]) == (7200, 16, 0, 1, "completed")
    assert names(compare("runs", "--min")) == ["a", "c", "b"]
    lines = command("compare", "runs").splitlines()
    assert lines[0] == "By val/a/fit, highest first."
    assert lines[3].split()[-7:] == ["4", "10", "2", "completed", "2h", "00m", "16.00"]


@pytest.mark.parametrize(
    ("logged", "goal"),
    [
        (["train/loss", "val/a/accuracy", "val/a/fit", "val/a/loss"], ("val/a/loss", "min")),
        (["loss", "val_acc"], ("val_acc", "max")),
        (["loss", "eval_samples_per_second", "eval_loss"], ("eval_loss", "min")),
        (["lr", "loss", "accuracy"], ("loss", "min")),
        (["val/terrain_iou"], ("val/terrain_iou", "max")),
        (["val/psnr/fine"], ("val/psnr/fine", "max")),
        (["val/top1_error"], ("val/top1_error", "min")),
        (["lr", "speed/samples_per_second", "heatmap"], (None, None)),
    ],
)
def test_without_checkpoint_best_it_goes_by_the_likeliest_result(run, compare, logged, goal):
    finished(run, [{"step": 1, **dict.fromkeys(logged, 1.0)}])
    [record] = compare(run)
    assert (record["by"], record["mode"]) == goal


def test_bad_input_is_named(run, command):
    finished(run, curve("val/loss", [1]))
    for words, message in [
        (["--by", "val/los"], "Did you mean 'val/loss'"),
        (["--max", "--min"], "opposite"),
        (["--json", "--csv"], "one of them"),
        (["missing"], "no run 'missing'"),
    ]:
        with pytest.raises(UserError, match=message):
            command("compare", run, *words)


def test_an_unknown_or_disputed_direction_is_asked_for(tmp_path, command, compare):
    for name, value in (("low", 0.1), ("high", 0.9)):
        finished(tmp_path / "runs" / name, curve("fit", [value]))
    for action in ("compare", "report"):
        with pytest.raises(UserError, match=r"highest fit is the best\. Give --min or --max"):
            command(action, "runs", "--by=fit")
    assert names(compare("runs", "--by=fit", "--max")) == ["high", "low"]
    stopping = [{"name": "early_stopping", "metric": "fit", "mode": "max"}]
    finished(tmp_path / "runs/says", curve("fit", [0.5]), callbacks=stopping)
    assert names(compare("runs", "--by=fit")) == ["high", "says", "low"]
    finished(tmp_path / "runs/contradicts", curve("fit", [0.5]), checkpoint={"best": "fit", "best_mode": "min"})
    with pytest.raises(UserError, match="The runs disagree"):
        command("compare", "runs")


@pytest.mark.parametrize(
    ("losses", "step"),
    [
        ([3, 0.1, math.nan, math.inf], 30),
        ([3, 0.1, 5, 50, 1e5, 1e38], 40),
        ([3, 0.1, 50, math.nan], 30),
        ([math.nan], 10),
        ([3, math.nan, 1e38, 0.1], None),
        ([4e7, 5e7], None),
        ([0, 1e-9, 20], None),
        ([3, 0.1, None], None),  # a script's word for "no value"
    ],
)
def test_a_run_whose_loss_ends_beyond_bounds_has_diverged_and_comes_last(tmp_path, command, compare, losses, step):
    scripted(tmp_path / "runs/tried", [{"step": 5, "val_acc": 0.9}, *curve("loss", losses)])
    scripted(tmp_path / "runs/sound", curve("val_acc", [0.5]))
    assert [(each["best"], each["diverged_step"]) for each in compare("runs")] == (
        [(0.5, None), (0.9, step)] if step else [(0.9, None), (0.5, None)]
    )
    assert (f"diverged at step {step} (completed)" in command("compare", "runs")) == bool(step)


def test_a_job_has_diverged_where_it_wrote_null(run, compare):
    finished(run, curve("val/a/accuracy", [0.5, None, 0.9, None, None]))
    assert compare(run)[0]["diverged_step"] == 40


def test_what_a_script_has_written_in_vain_is_named(tmp_path, cli):
    lines = [{"epoch": 1, "val_loss": 2}, {"step": "2", "val_loss": 1}, {"step": 3, "val_loss": "0.5", "id": "007"}]
    scripted(tmp_path / "runs/a", lines, results=[0.9])
    warnings = cli("compare", "runs").stderr
    assert "a: 2 lines of metrics.jsonl are left out" in warnings and "a: results.json is left out" in warnings
    assert "a: Values of 'val_loss' are left out" in warnings


def test_seeds_are_grouped_unless_a_run_was_steered(tmp_path, command, compare):
    for name, lr, seed, loss in [("a0", 0.1, 0, 1), ("a1", 0.1, 1, 5), ("a2", 0.1, 2, None), ("b0", 0.2, 0, 2)]:
        site = {"time": "01:00:00"} if seed else {}
        finished(tmp_path / "runs" / name, curve("loss", [loss]), train={"seed": seed}, slurm=site, **with_rate(lr))
    finished(tmp_path / "runs/b1", curve("loss", [0, None]), train={"seed": 1}, **with_rate(0.2))
    steered = finished(tmp_path / "runs/c3", curve("loss", [9]), train={"seed": 3}, **with_rate(0.5))
    resumed(steered, curve("loss", [8], start=10), **with_rate(0.1))
    b, a, c = compare("runs", "--seeds")
    assert (a["mean"], a["std"], a["seeds"], len(a["runs"])) == (3, pytest.approx(8**0.5), 2, 3)
    assert (b["mean"], b["std"], b["settings"]) == (2, None, {"optimizers.default.lr": 0.2})
    assert c["changes"] == [{"step": 10, "key": "optimizers.default.lr", "before": 0.5, "after": 0.1}]
    text = command("compare", "runs", "--seeds")
    assert "2 of 3" in text and "0.5 -> 0.1 at step 10" in text


def test_text_stays_text_in_a_spreadsheet_and_on_a_terminal(tmp_path, command):
    texts = ["=1+1", "@SUM(A1)", "-2+3", " +1", "007", "1e5", "3/4", 'a,"b"\nc', "\x1b[2J"]
    for index, text in enumerate(texts):
        finished(tmp_path / f"runs/{index}", curve("loss", [index - 1]), params={"note": text, "shift": -index})
    rows = list(csv.DictReader(io.StringIO(command("compare", "runs", "--csv"))))
    assert [row["params.note"] for row in rows] == [*(f"'{text}" for text in texts[:7]), *texts[7:]]
    assert (rows[0]["best"], rows[1]["params.shift"]) == ("-1", "-1")
    table = command("compare", "runs")
    assert len(table.splitlines()) == 3 + len(texts) and "\x1b" not in table


def test_a_commands_options_are_settings():
    words = ["python", "t.py", "--lr", "{rate}", "--seed=3", "--shift", "-0.5", "--amp", "model.depth=007", "data"]
    settings = settings_of({"command": {"words": words, "values": {"rate": "1e-3"}}})
    own = {"command": "python t.py data", "rate": 0.001, "seed": 3, "shift": -0.5, "amp": "true", "model.depth": "007"}
    assert own.items() <= settings.items() and not {"lr", "train.seed"} & settings.keys()
    settings = settings_of({"command": {"words": ["train", "--seed", "1", "mnist"]}})
    assert (settings["seed"], settings["command"]) == (1, "train mnist")
    runs = [{"slurm": {"max_parallel": each}, "command": {"words": ["train", f"--lr={each}"]}} for each in (1, 2)]
    assert differing([settings_of(each) for each in runs]) == ["lr", "slurm.max_parallel"]


def test_a_sweep_of_a_command_that_writes_its_own_results(tmp_path, cli, command, compare):
    (tmp_path / "train.py").write_text(
        "import json, sys\n"
        "out, lr = sys.argv[1], float(sys.argv[2])\n"
        "lines = [{'step': 1, 'loss': lr, 'phase': 'a'}, {'loss': 0}, [1], {'step': 2, 'loss': float('nan')}]\n"
        "open(out + '/metrics.jsonl', 'w').write('\\r\\n'.join(map(json.dumps, lines)))\n"
        "json.dump({'accuracy': lr, 'model': 'big'}, open(out + '/results.json', 'w'))\n"
    )
    cli("run", "--local", "--run-dir=sweep", "--sweep=lr=2,1,3", "--", sys.executable, "train.py", "{run}", "{lr}")
    shutil.rmtree(tmp_path / "sweep/2-lr_3")
    assert [(each["settings"]["lr"], each["best"], each["best_step"]) for each in compare("sweep")] == [
        (1, 1, 1),
        (2, 2, 1),
    ]
    assert [each["best"] for each in compare(*(tmp_path / "sweep").iterdir(), "--by=accuracy")] == [2, 1]
    page = Path(command("report", "sweep").strip()).read_text()
    assert '"name":"loss"' in page and "2 lines of metrics.jsonl are left out" in page
    assert "keeps its own checkpoints" in command("clean", "sweep", "--yes")
    with pytest.raises(UserError, match="keeps its own checkpoints"):
        command("export", "sweep", "--best")
