"""Mistakes that must not pass without a word."""

import pytest
import torch
from torch.utils.data import DataLoader

from launcher import Output, UserError
from tests.support.extras import Line
from tests.support.training import column, train, weights


class Steep(Line):
    """From the third step on, its gradients are finite and their squares are not."""

    def __init__(self, params):
        super().__init__(params)
        self.weight = torch.nn.Parameter(torch.zeros(2))

    def forward(self, batch):
        return Output({"line": self.weight.sum() * (1e20 if self.progress.step >= 2 else 1)})


def test_a_norm_that_overflows_is_no_silent_step_of_zero(tmp_path, caplog):
    settings = {"train.clip_grad_norm": 1, "optimizers.default.momentum": 0.9}
    run = train(tmp_path / "short", Steep, settings | {"train.steps": 3})
    assert "Step 3 was skipped: the gradients' norm is not finite" in caplog.text
    assert column(run, "train/skipped_steps") == [1]
    assert weights(run)["weight"].tolist() == pytest.approx([-0.29 * 0.5**0.5] * 2)
    with pytest.raises(UserError, match="norm has not been finite for 3 steps"):
        train(tmp_path / "long", Steep, settings | {"recovery.max_nonfinite_steps": 3})


class Direct(Line):
    def train_data(self):
        return DataLoader(super().train_data(), 4)


class InValidation(Line):
    def val_data(self):
        return {"same": DataLoader(self.train_data())}


@pytest.mark.parametrize("kind", [Direct, InValidation])
def test_a_loader_in_place_of_a_dataset_is_refused(run, kind):
    with pytest.raises(UserError, match=r"_data\(\).* returned a DataLoader. Return its dataset"):
        train(run, kind)
