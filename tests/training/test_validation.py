"""Evaluators, even shards, the trial after the first step, and evaluation by itself."""

import json

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import TensorDataset
from torchmetrics import MeanMetric, Metric
from torchmetrics.classification import MulticlassRecall

import launcher
from launcher import Output, UserError
from launcher.runs.directory import Run
from launcher.runs.files import write_json
from tests.support.extras import Line
from tests.support.runs import EXTRAS, LINE, assert_same_bits, attempts, last_checkpoint, make_run
from tests.support.training import column, named, train, weights

LONG = {"train.steps": 500, "validation.every_steps": 500}


def results(run):
    return json.loads((run / "results.json").read_text())


class Scores(Metric):
    def __init__(self):
        super().__init__()
        self.in_dict, self.in_list = {"mean": MeanMetric()}, [MulticlassRecall(2, average=None)]

    def update(self, batch, output):
        self.in_dict["mean"].update(batch[0])
        self.in_list[0].update((batch[0] > 8).long(), (batch[0] > 5).long())

    def compute(self):
        return {"mean": self.in_dict["mean"].compute(), "recall": self.in_list[0].compute()}


class Scored(Line):
    def __init__(self, params):
        super().__init__(params)
        self.kept = [Scores()]

    def evaluator(self, name):
        return self.kept[0]


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_metrics_in_plain_containers_count_every_sample_and_classes_are_logged_by_index(run, ranks):
    train(run, Scored, ranks=ranks)
    assert [column(run, f"val/same/{key}") for key in ("mean", "recall/0", "recall/1")] == [
        [5.5] * 3,
        [1] * 3,
        [0.5] * 3,
    ]


class Contrastive(Line):
    def forward(self, batch):
        gathered = [torch.empty_like(batch[0]) for _ in range(dist.get_world_size())]
        dist.all_gather(gathered, batch[0])
        return Output({"all": self.weight * torch.cat(gathered).mean()}, {"sample": batch[0].mean()})


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"train.batch_size": 5},
        {"train.batch_size": 5, "train.micro_batch_size": 1},
        {"params.samples": 17},
        {"params.samples": 15, "validation.batch_size": 4},
    ],
)
def test_a_loss_that_gathers_uneven_shards_is_told_how_to_get_even_ones(run, settings):
    with pytest.raises(RuntimeError, match=r"UserError: forward calls all_gather.*train.even_shards=true"):
        train(run, Contrastive, LONG | settings, ranks=2)
    assert launcher.status(run)["attempts"][0]["end_step"] <= 1


class FlatContrastive(Line):
    def forward(self, batch):
        gathered = batch[0].repeat(dist.get_world_size())
        dist.all_gather_into_tensor(gathered, batch[0])
        return Output({"all": self.weight * gathered.mean()})


@pytest.mark.slow
def test_so_is_one_that_gathers_into_one_tensor(run):
    with pytest.raises(RuntimeError, match=r"UserError: forward calls all_gather.*train.even_shards=true"):
        train(run, FlatContrastive, LONG | {"train.batch_size": 5}, ranks=2)


@pytest.mark.slow
def test_even_shards_still_count_each_sample_once(run):
    train(run, Contrastive, {"params.samples": 17, "train.batch_size": 6, "train.even_shards": True}, ranks=3)
    assert results(run)["val/same/sample"] == pytest.approx(8)


def test_a_batch_that_cannot_be_shared_evenly_is_refused(run):
    with pytest.raises(UserError, match="3 ranks cannot share a batch of 4 evenly"):
        launcher.submit(LINE, {"train.even_shards": True}, local=True, procs=3, run_dir=run)
    assert not run.exists()


class BreaksInTheLastBatch(Line):
    def forward(self, batch):
        assert self.training or len(batch[0]) == 4, "an odd batch"
        return super().forward(batch)


def test_a_validation_that_would_fail_fails_after_the_first_step(tmp_path):
    with pytest.raises(AssertionError, match="an odd batch") as caught:
        train(tmp_path / "run", BreaksInTheLastBatch, LONG | {"params.samples": 41})
    assert attempts(tmp_path / "run") == [(0, 1, "crashed")] and "trial_batches=0" in caught.value.__notes__[0]
    stopping = [{"name": "early_stopping", "metric": "val/same/los", "mode": "min"}]
    with pytest.raises(UserError, match=r"early_stopping.metric.*Did you mean 'val/same/loss'"):
        train(tmp_path / "typo", Line, LONG | {"callbacks": stopping})
    assert attempts(tmp_path / "typo") == [(0, 1, "error")]


class Unsaveable(Line):
    def get_extra_state(self):
        return {"when": object()} if self.progress.step else {}


def test_a_save_that_would_fail_fails_after_the_first_step(run):
    with pytest.raises(UserError, match=r"_extra_state.when is a object"):
        train(run, Unsaveable, LONG)
    assert attempts(run) == [(0, 1, "error")]


class NeedsAll(Metric):
    def __init__(self):
        super().__init__()
        self.add_state("seen", [], "cat")

    def update(self, batch, output):
        self.seen.append(batch[0])

    def compute(self):
        return {"last": torch.cat(self.seen).view(12)[-1]}


class Whole(Line):
    def evaluator(self, name):
        return NeedsAll()


def test_an_evaluator_that_needs_all_the_data_passes_the_trial(run):
    assert (
        results(train(run, Whole, {"checkpoint.best": "val/same/last", "checkpoint.best_mode": "min"}))["val/same/last"]
        == 11
    )


class Impressionable(Line):
    """Every forward pass, in validation too, changes state of each kind on which training depends."""

    def __init__(self, params):
        super().__init__(params)
        self.register_buffer("saved", torch.zeros(()))
        self.register_buffer("rebound", torch.zeros(()), persistent=False)
        self.register_buffer("bank", torch.zeros(300, 256), persistent=False)
        self.calls, self.history, self.table, self.generator = 0, [], {"array": np.zeros(1)}, np.random.default_rng(0)

    def train(self, mode=True):
        self.weight.data += 1e4 * (self.training - mode)  # as a LoRA layer's merge, it loses the last bits
        return super().train(mode)

    def forward(self, batch):
        self.saved += self.bank.add_(1).mean()
        self.rebound, self.calls = self.rebound + 1, self.calls + 1
        self.history.append(0)
        self.table["array"] += 1
        state = self.saved + self.rebound + self.calls + len(self.history) + self.table["array"].item()
        return Output({"fit": (self.weight - state - self.generator.random()).square()})


def test_the_trial_leaves_no_trace(tmp_path):
    settings = {"callbacks": [{"name": f"{EXTRAS}:Diary"}]}
    without = train(tmp_path / "without", Impressionable, settings | {"validation.trial_batches": 0})
    assert_same_bits(train(tmp_path / "with", Impressionable, settings), without)


class Held(Line):
    class Params(Line.Params):
        split: str = "same"

    def __init__(self, params):
        super().__init__(params)
        self.unused = nn.Identity()

    def val_data(self):
        return {self.params.split: TensorDataset(torch.ones(2))}


def evaluate(run, folder, settings):
    """As `launcher eval` does, without its processes."""
    evaluation = Run(make_run(folder, {"job": named(Held), "validation.only": True, **settings}, LINE))
    torch.save({key: value for key, value in last_checkpoint(run).items() if key != "run"}, evaluation.checkpoint(8))
    return launcher.Trainer(evaluation.path)()


def test_an_evaluation_takes_any_callbacks_and_any_dataset(tmp_path, run):
    callbacks = [{"name": "early_stopping", "metric": "val/same/loss"}, {"name": "ema"}]
    train(run, Held, {"callbacks": callbacks})
    averaged = evaluate(run, tmp_path / "test set", {"callbacks": callbacks, "params.split": "test"})
    assert averaged["val/test/loss"] == results(run)["val/same/loss"]
    raw = evaluate(run, tmp_path / "raw", {"callbacks": []})
    assert raw["val/same/loss"] == weights(run)["weight"].item() != averaged["val/test/loss"]


def best_step(run):
    return torch.load(run / "checkpoints" / "best.pt", weights_only=True)["step"]


def test_another_result_chooses_another_best_checkpoint(run):
    settings = {"checkpoint": {"best": "val/same/loss", "every_steps": 3, "keep": 9}}
    trainer = launcher.Trainer(
        make_run(run, settings | {"callbacks": [{"name": f"{EXTRAS}:StopAt", "steps": [7]}]}, LINE)
    )
    with pytest.raises(SystemExit):
        trainer()
    assert best_step(run) == 6
    config = json.loads((run / "config.json").read_text())
    config["checkpoint"]["best_mode"] = "max"
    write_json(run / "config.json", config)
    trainer()
    assert best_step(run) == 3


@pytest.mark.slow
def test_a_branch_keeps_the_best_checkpoint_from_before_it(tmp_path, run, cli):
    train(run, Line, {"checkpoint": {"best": "val/same/loss", "best_mode": "max", "every_steps": 1, "keep": 3}})
    (run / "code").mkdir()
    cli("resume", run, "--from-step", 7, "--run-dir", tmp_path / "branch")
    assert best_step(tmp_path / "branch") == 3
