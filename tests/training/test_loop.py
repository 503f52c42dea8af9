"""The trainer's features on one rank, each through interruptions."""

import json
import math

import pytest
import torch

import launcher
from launcher import UserError
from tests.support.runs import (
    EXTRAS,
    LINE,
    TOY,
    assert_resumes_exactly,
    assert_same_bits,
    attempts,
    last_checkpoint,
    make_run,
    metrics,
    train_here,
    train_with_stops,
)
from tests.support.training import column, run_ahead_as_on_a_gpu


def steps_with(run, key):
    return [line["step"] for line in metrics(run) if key in line]


def saved_steps(run):
    return [int(path.stem[5:]) for path in sorted((run / "checkpoints").glob("step-*.pt"))]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.slow
def test_resume_after_every_single_step(tmp_path, workers):
    assert_resumes_exactly(tmp_path, {"train.workers": workers}, steps=range(1, 13))


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision(tmp_path, precision):
    try:
        run = assert_resumes_exactly(tmp_path, {"train.precision": precision, "train.deterministic": True})
    except UserError as error:
        assert f"cannot train in {precision}" in str(error)
        pytest.skip(str(error))
    finally:
        torch.use_deterministic_algorithms(False)
    full = train_here(tmp_path / "fp32")
    assert column(run, "train/loss") != column(full, "train/loss")
    assert column(run, "val/points/loss") == pytest.approx(column(full, "val/points/loss"), rel=0.5)
    assert (last_checkpoint(run)["scaler"] is not None) == (precision == "fp16")


def test_the_gpus_way_to_skip_a_step_gives_the_same_result(tmp_path, orders, monkeypatch, caplog):
    """There, the fused optimizer skips by itself and the host learns of it a step later. The CPU can do the same."""
    config = tmp_path / "adamw.yaml"
    config.write_text(
        f"job: {TOY.with_suffix('.py')}:Toy\ntrain: {{batch_size: 10, steps: 4}}\n"
        "optimizers: {body: {}, head: {}}"
    )
    for name in ("at once", "late"):
        orders.give("step-1", "nan"), orders.give("step-3", "infinite_term")
        caplog.clear()
        train_here(tmp_path / name, config=config)
        assert "Step 2 was skipped: the loss 'fit' and 'small'" in caplog.text
        assert "Step 4 was skipped: the loss 'small'" in caplog.text
        run_ahead_as_on_a_gpu(monkeypatch)
    assert column(tmp_path / "late", "train/skipped_steps") == [2]
    assert_same_bits(tmp_path / "late", tmp_path / "at once")


def test_a_precision_that_the_gpu_lacks(monkeypatch):
    from launcher.config.schema import Train
    from launcher.job.step.precision import set_up_arithmetic

    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: including_emulation)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Tesla V100")
    with pytest.raises(UserError, match=r"Tesla V100 cannot train in bf16. Set train.precision to fp16 or fp32"):
        set_up_arithmetic(Train(precision="bf16"), torch.device("cuda", 0))


@pytest.mark.parametrize(("epochs", "steps", "expected"), [(2, None, 6), (2, 4, 4), (1, 100, 3), (None, 7, 7)])
def test_the_run_ends_at_the_first_limit_with_a_validation_and_a_checkpoint(run, epochs, steps, expected):
    train_here(run, {"train.epochs": epochs, "train.steps": steps}, LINE)
    assert steps_with(run, "val/same/loss")[-1] == last_checkpoint(run)["step"] == expected


def test_every_epoch_sees_each_sample_once_in_a_new_order(run):
    train_with_stops(run, [5, 12, 13], {"train.batch_size": 1, "train.steps": 24}, LINE)
    first, second = (column(run, "train/sample")[start : start + 12] for start in (0, 12))
    assert sorted(first) == sorted(second) == list(range(12)) and first != second
    assert len(set(column(run, "train/draw"))) == 24


def test_cadences_by_steps_and_epochs(tmp_path):
    by_steps = {"validation.every_steps": 5, "checkpoint": {"every_steps": 2, "keep": 3}, "log.every_steps": 4}
    run = train_here(tmp_path / "steps", by_steps, LINE)
    assert (steps_with(run, "val/same/loss"), saved_steps(run), steps_with(run, "train/loss")) == (
        [5, 8],
        [4, 6, 8],
        [4, 5, 8],
    )
    by_epochs = {
        "validation.every_epochs": 2,
        "checkpoint.every_epochs": 1,
        "log": {"every_epochs": 1, "every_steps": None},
    }
    run = train_here(tmp_path / "epochs", by_epochs, LINE)
    assert (steps_with(run, "val/same/loss"), saved_steps(run), steps_with(run, "train/loss")) == (
        [6, 8],
        [3, 6, 8],
        [3, 6, 8],
    )
    assert saved_steps(train_here(tmp_path / "minutes", {"checkpoint": {"every_minutes": 1e-9, "keep": 9}}, LINE)) == [
        *range(1, 9)
    ]


def test_the_best_checkpoint_outlives_pruning(tmp_path):
    settings = {"checkpoint": {"every_steps": 1, "keep": 1, "best": "val/same/loss", "best_mode": "max"}}
    run = assert_resumes_exactly(tmp_path, settings, LINE)
    assert saved_steps(run) == [3, 8]  # the loss only falls, so the first validation has the highest
    assert torch.load(run / "checkpoints" / "best.pt", weights_only=True)["step"] == 3
    with pytest.raises(UserError, match=r"checkpoint.best.*Did you mean 'val/same/loss'"):
        train_here(tmp_path / "typo", {"checkpoint.best": "val/same/los", "checkpoint.best_mode": "min"}, LINE)
    assert attempts(tmp_path / "typo") == [(0, 1, "error")]


def test_a_crash_in_validation_loses_no_step(tmp_path, run, orders):
    orders.give("validation", "raise")
    trainer = launcher.Trainer(make_run(run))
    with pytest.raises(ValueError, match="the toy broke"):
        trainer()
    trainer()
    assert attempts(run) == [(0, 4, "crashed"), (4, 12, "completed")]
    assert_same_bits(run, train_here(tmp_path / "straight"))


def cosine(step, length):
    return (1 + math.cos(math.pi * step / length)) / 2


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        ({"name": "constant", "warmup_steps": 4}, [0.25, 0.5, 0.75, 1, 1, 1, 1, 1]),
        ({"name": "cosine"}, [cosine(step, 8) for step in range(8)]),
        ({"name": "cosine", "warmup_steps": 2}, [0.5, 1, *(cosine(step, 6) for step in range(6))]),
        ({"name": "cosine", "interval": "epoch"}, [cosine(step // 3, 3) for step in range(8)]),
        (
            {"name": "multi_step", "milestones": [3, 6], "gamma": 0.5, "warmup_steps": 2},
            [0.5, 1, 1, 0.5, 0.5, 0.5, 0.25, 0.25],
        ),
        ({"name": "exponential", "gamma": 0.5, "interval": "epoch"}, [1, 1, 1, 0.5, 0.5, 0.5, 0.25, 0.25]),
        ({"name": "torch.optim.lr_scheduler.StepLR", "step_size": 4}, [1, 1, 1, 1, 0.1, 0.1, 0.1, 0.1]),
        (
            {
                "name": "torch.optim.lr_scheduler:ReduceLROnPlateau",
                "monitor": "val/same/sample",
                "patience": 0,
                "mode": "min",
            },
            [1, 1, 1, 1, 1, 1, 0.1, 0.1],
        ),
    ],
)
def test_schedules(tmp_path, schedule, factors):
    run = assert_resumes_exactly(tmp_path, {"optimizers.default.schedule": schedule}, LINE)
    rates = column(run, "lr/default")
    assert rates == pytest.approx([0.1 * factor for factor in factors])
    moved = sum(rate * sample for rate, sample in zip(rates, column(run, "train/sample"), strict=True))
    assert last_checkpoint(run)["model"]["weight"].item() == pytest.approx(-moved)


@pytest.mark.parametrize("steps", [1, 2, 4, 20])
def test_one_cycle_of_any_length_follows_torch(run, steps):
    train_here(
        run, {"train.steps": steps, "optimizers.default.schedule": {"name": "one_cycle", "pct_start": 0.25}}, LINE
    )
    rates = column(run, "lr/default")
    assert len(rates) == steps and rates[-1] == pytest.approx(0.1 / 25 / 1e4)
    if steps == 20:
        assert rates[0] == pytest.approx(0.1 / 25) and rates[4] == pytest.approx(0.1) == max(rates)


def test_the_optimizers_own_arguments_arrive_as_meant(run):
    train_here(
        run, {"optimizers.default": {"momentum": 0.5, "nesterov": "no", "schedule": {"name": "one_cycle"}}}, LINE
    )
    [group] = last_checkpoint(run)["optimizers"]["default"]["optimizer"]["param_groups"]
    assert (group["momentum"], group["nesterov"]) == (0.5, False)


def test_a_run_cut_short_to_its_saved_step_still_ends_with_a_validation(run):
    with pytest.raises(SystemExit):
        launcher.Trainer(make_run(run, {"callbacks": [{"name": f"{EXTRAS}:StopAt", "steps": [4]}]}, LINE))()
    config = json.loads((run / "config.json").read_text())
    config["train"]["steps"] = 4
    (run / "config.json").write_text(json.dumps(config))
    launcher.Trainer(run)()
    assert steps_with(run, "val/same/loss") == [3, 4] and steps_with(run, "train/loss")[:3] == [1, 2, 3]


def test_accumulation_gives_the_whole_batchs_gradient_and_clipping_logs_its_norm(tmp_path):
    whole = train_here(tmp_path / "whole", config=LINE)
    pieces = train_here(tmp_path / "pieces", {"train.micro_batch_size": 3}, LINE)
    torch.testing.assert_close(last_checkpoint(pieces)["model"], last_checkpoint(whole)["model"])
    clipped = train_here(tmp_path / "clipped", {"train.clip_grad_norm": 0.5}, LINE)
    assert column(clipped, "train/grad_norm") == pytest.approx(column(whole, "train/sample"))
    assert last_checkpoint(clipped)["model"]["weight"].item() == pytest.approx(-8 * 0.1 * 0.5, rel=1e-5)


def test_callbacks_see_each_moment_once_and_keep_their_state(tmp_path):
    run = assert_resumes_exactly(
        tmp_path, {"callbacks": [{"name": f"{EXTRAS}:Diary"}], "train.steps": 7}, LINE, steps=(1, 3, 5)
    )
    assert last_checkpoint(run)["callbacks"][0]["entries"] == [
        *("epoch 0", "epoch end at 3", "validated 4 at 3", "epoch 1", "epoch end at 6", "validated 4 at 6"),
        *("epoch 2", "validated 4 at 7"),
    ]
    assert column(run, "diary/length") == [1, 1, 1, 4, 4, 4, 7]


def test_early_stopping_ends_a_run_that_has_no_limit(tmp_path):
    stopping = {"name": "early_stopping", "metric": "val/same/sample", "patience": 2, "mode": "min"}
    run = assert_resumes_exactly(tmp_path, {"train.steps": None, "callbacks": [stopping]}, LINE, steps=(4, 7))
    assert attempts(run)[-1] == (7, 9, "completed") and launcher.status(run)["total_steps"] is None


def test_the_average_is_validated_and_loaded_but_not_trained(tmp_path):
    plain = train_here(tmp_path / "plain", {"checkpoint": {"every_steps": 1, "keep": 9}}, LINE)
    run = assert_resumes_exactly(tmp_path, {"callbacks": [{"name": "ema", "decay": 0.3}]}, LINE)
    average = 0.0
    for step in range(1, 9):
        weight = torch.load(plain / "checkpoints" / f"step-{step:09}.pt", weights_only=True)["model"]["weight"].item()
        average += (1 - min(0.3, step / (step + 9))) * (weight - average)
    assert last_checkpoint(run)["model"]["weight"].item() == weight
    assert launcher.load_job(run).weight.item() == pytest.approx(average)
    assert column(run, "val/same/loss")[-1] == pytest.approx(average * 5.5)


def test_the_dynamic_batch_follows_its_count(tmp_path):
    run = assert_resumes_exactly(tmp_path, {"job": f"{EXTRAS}:Rays"}, LINE)
    per_ray = [4 * (sample + step) for step, sample in enumerate(column(run, "train/sample"))]
    assert column(run, "dynamic_batch/points") == [min(500, round(6000 / points)) for points in per_ray]
    assert min(column(run, "speed/points_per_second")) > 0
    with pytest.raises(UserError, match=r"needs the count 'points'.*Output\(counts="):
        train_here(tmp_path / "silent", {"job": f"{EXTRAS}:Rays", "params.report": False}, LINE)


@pytest.mark.parametrize(("reported", "size"), [(0, 20), (float("nan"), 20), (1e-9, 50), (1e12, 2), (200, 5)])
def test_the_dynamic_batch_is_bounded(reported, size):
    controller = launcher.DynamicBatchSize("points", target=100, initial=10, minimum=2, maximum=50)
    controller.update({"points": reported})
    assert controller.size == size


def test_timing_and_the_profiler(run, caplog):
    train_here(run, {"log.trace_steps": [3, 4]}, LINE)
    names = ("samples_per_second", "step_seconds", "data_wait_seconds", "eta_seconds", "peak_memory_mb")
    assert all(metrics(run)[0][f"speed/{name}"] > 0 for name in names)
    [trace] = run.glob("trace-*.json")
    assert (
        sum(event.get("name") == "Optimizer.step#SGD.step" for event in json.loads(trace.read_text())["traceEvents"])
        == 2
    )
    assert all(phase in caplog.text for phase in ("start-up", "data", "compute", "validation", "saving"))


def test_a_log_message_during_slow_set_up_is_a_sign_of_life(tmp_path, run, monkeypatch):
    monkeypatch.setattr("launcher.runs.heartbeat.MAX_BEAT_SECONDS", 0)
    (tmp_path / "slow.py").write_text(
        "import logging, pathlib\nfrom tests.support.extras import Line\n"
        "class Slow(Line):\n"
        "    def train_data(self):\n"
        f"        (heartbeat := pathlib.Path('{run}/events/heartbeat')).unlink()\n"
        "        logging.getLogger(__name__).info('Indexing: 10 of 1000')\n"
        "        assert heartbeat.exists()\n"
        "        return super().train_data()\n"
    )
    assert attempts(train_here(run, {"job": f"{tmp_path}/slow.py:Slow"}, LINE)) == [(0, 8, "completed")]


def test_no_whole_checkpoint_is_an_error_and_never_a_new_start(run):
    trainer = launcher.Trainer(make_run(run, {"callbacks": [{"name": f"{EXTRAS}:StopAt", "steps": [3]}]}, LINE))
    with pytest.raises(SystemExit):
        trainer()
    [path] = (run / "checkpoints").iterdir()
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(UserError, match=r"No whole checkpoint.*step-000000003.pt: it is cut short"):
        trainer()
    path.unlink()
    with pytest.raises(UserError, match=r"No whole checkpoint.*empty"):
        trainer()
    assert launcher.status(run)["state"] == "failed"


MISTAKES = {
    "def forward(self, batch): return self.weight * 2": "forward returned a Tensor",
    "def forward(self, batch): return Output({'a': self.weight * batch[0]})": r"loss 'a' has the shape \(4,\)",
    "def forward(self, batch): return Output({'a': 1.5})": "The loss 'a' is a plain number",
    "def forward(self, batch): return Output({'a': self.weight * 1}, {'m': 'high'})": "m is 'high', not a single",
    "def forward(self, batch): return Output({})": "no loss that depends on the parameters",
    "def forward(self, batch): return Output({'a': self.weight / 0})": "'a' has not been finite for 8 steps",
    "def train_data(self): return iter([1])": "Return a Dataset with __len__",
    "def train_data(self): return torch.utils.data.DataLoader([1])": "a DataLoader. Return its dataset",
    "def forward(self, batch): return Output({'a': self.weight * 1}, weight=-1)": "Output.weight is -1",
    "def get_extra_state(self): return 1": r"get_extra_state.. needs set_extra_state",
    "def parameter_groups(self): return {'default': [torch.nn.Parameter(torch.ones(1))]}": "not among the job's own",
    "def parameter_groups(self): return {'default': [{'params': [self.weight]}]}": "return several groups",
    "def train_data(self): return [1]": "1 samples, fewer than a batch of 4",
    "def val_data(self): return [1]": "val_data.. must map names to datasets",
    "def get_extra_state(self): return {'where': slice(1)}": "model._extra_state.where is a slice",
    "def preview(self, batch, output): return {'p': torch.zeros(3, 8, 8)}": r"val/same/p has the shape \(3, 8, 8\)",
}


@pytest.mark.parametrize(("method", "message"), MISTAKES.items())
def test_a_mistake_in_a_job_is_named(tmp_path, method, message):
    imports = "import torch\nfrom launcher import Output\n"
    imports += "from tests.support.extras import Line\n"
    (tmp_path / "wrong.py").write_text(f"{imports}class Wrong(Line):\n    {method}")
    with pytest.raises(UserError, match=message):
        train_here(tmp_path / "run", {"job": f"{tmp_path}/wrong.py:Wrong"}, LINE)
