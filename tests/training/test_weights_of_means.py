"""`Output.weight`: a mean over tokens is the same however the batch is split."""

import pytest
import torch
from torch.utils.data import TensorDataset

from launcher import Output
from tests.support.extras import Line
from tests.support.training import column, run_ahead_as_on_a_gpu, train, weights

ONE_STEP = {"train.steps": 1, "optimizers.default.lr": 1}


class Tokens(Line):
    """Four sentences with 9, 1, 0 and 0 labels. Only the second's has a loss, so the mean is 0.1 x weight."""

    def train_data(self):
        return TensorDataset(torch.tensor([9.0, 1, 0, 0]), torch.tensor([0.0, 1, 0, 0]))

    def forward(self, batch):
        tokens, total = (each.sum() for each in batch)
        return Output({"next": self.weight * total / tokens}, {"share": total / tokens}, weight=tokens)


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        (1, {}),
        (1, {"train.micro_batch_size": 1}),
        (1, {"train.micro_batch_size": 3, "train.clip_grad_norm": 5}),
        pytest.param(4, {}, marks=pytest.mark.slow),
        pytest.param(3, {"train.unused_parameters": True, "train.micro_batch_size": 1}, marks=pytest.mark.slow),
    ],
)
def test_any_split_gives_the_mean_over_all_tokens(run, ranks, settings):
    train(run, Tokens, ONE_STEP | settings, ranks)
    assert weights(run)["weight"].item() == pytest.approx(-0.1)
    assert column(run, "train/share") == column(run, "val/same/share") == [pytest.approx(0.1)]
    assert column(run, "val/same/loss") == [pytest.approx(-0.01)] and not column(run, "train/skipped_steps")


class Unlabelled(Line):
    """Has labels in its first step only."""

    def forward(self, batch):
        tokens = 3 * (self.progress.step == 0 or not self.training)
        return Output({"next": (self.weight + 1) * tokens / torch.tensor(tokens)}, weight=tokens)


@pytest.mark.parametrize("way", ["at once", "as on a GPU", pytest.param("two ranks", marks=pytest.mark.slow)])
def test_steps_without_weight_update_nothing_and_are_no_failure(run, monkeypatch, way):
    if way == "as on a GPU":
        run_ahead_as_on_a_gpu(monkeypatch)
    settings = {"optimizers.default": {"name": "adamw", "lr": 0.5}, "recovery.max_nonfinite_steps": 2}
    train(run, Unlabelled, settings | {"train.micro_batch_size": 1}, ranks=2 if way == "two ranks" else 1)
    assert weights(run)["weight"].item() == pytest.approx(-0.5)
    assert column(run, "train/loss") == [1] and not column(run, "train/skipped_steps")


def test_the_gpus_way_corrects_the_gradient_too(run, monkeypatch):
    run_ahead_as_on_a_gpu(monkeypatch)
    settings = {"optimizers.default.name": "adamw", "train.micro_batch_size": 1, "train.clip_grad_norm": 5}
    assert column(train(run, Tokens, ONE_STEP | settings), "train/grad_norm") == [pytest.approx(0.1)]


class Clamped(Line):
    def __init__(self, params):
        super().__init__(params)
        self.weight.register_hook(lambda gradient: gradient.clamp(max=2))

    def forward(self, batch):
        return Output({"pixels": self.weight * 1}, weight=len(batch[0]) * 512 * 512)


def test_large_weights_do_not_inflate_the_backward_pass(run):
    assert weights(train(run, Clamped, {"train.micro_batch_size": 1}, stops=[2]))["weight"].item() == pytest.approx(
        -0.8
    )
