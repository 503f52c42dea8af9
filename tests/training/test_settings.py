"""Arguments that YAML has read as text reach a class as they were meant, or are refused."""

import pytest
import torch
from torch.optim.lr_scheduler import MultiStepLR

from launcher import UserError
from launcher.job.callbacks import EarlyStopping
from launcher.job.settings import construct


def adam(**arguments):
    return construct(torch.optim.AdamW, (), [torch.nn.Parameter(torch.zeros(1))], **arguments)


def test_quoted_numbers_and_switches_are_taken_as_meant():
    optimizer = adam(betas=["0.5", "0.75"], weight_decay="1e-2", fused="no")
    assert [optimizer.defaults[name] for name in ("weight_decay", "fused")] == [0.01, False]
    assert list(optimizer.defaults["betas"]) == [0.5, 0.75]
    assert construct(MultiStepLR, (), optimizer, milestones=["10", 20]).milestones == {10: 1, 20: 1}
    stopping = construct(EarlyStopping, (), metric="007", patience="2", min_delta="0.5")
    assert (stopping.metric, stopping.patience, stopping.min_delta) == ("007", 2, 0.5)


@pytest.mark.parametrize("milestones", ["10, 20", "(10, 20)", ["10 20"], ["10k"]])
def test_milestones_that_would_never_be_reached_are_refused(milestones):
    with pytest.raises(UserError, match=r"schedule\.milestones: .* is read as text.*\[10, 20\]"):
        construct(MultiStepLR, ("schedule",), adam(), milestones=milestones)


def test_text_stays_where_a_class_may_want_it():
    class Mine:
        def __init__(self, either: int | str, sloppy: int, unknown=3):
            self.given = either, sloppy, unknown

    assert construct(Mine, (), either="1,2", sloppy="auto", unknown="007").given == ("1,2", "auto", "007")
