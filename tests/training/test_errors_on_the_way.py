"""No error is swallowed on the way to or from a checkpoint."""

import pytest
import torch
from torch import nn

import launcher
from launcher.core.checkpointer import Checkpointer
from launcher.runs.directory import Run
from tests.support.extras import Line
from tests.support.runs import make_run
from tests.support.training import named, notes, train


class FailsOnce(launcher.Callback):
    def state_dict(self):
        if not self.is_first_rank and self.progress.step == self.fails_at:
            raise OSError("the counter cannot be read")
        return {"count": self.progress.step}

    def __init__(self, fails_at):
        self.fails_at = fails_at


@pytest.mark.slow
@pytest.mark.parametrize("survivors_save", [True, False], ids=["between steps", "at a save"])
def test_a_rank_whose_callback_cannot_give_its_state_does_not_get_another_ranks(run, survivors_save):
    settings = {"callbacks": [{"name": named(FailsOnce), "fails_at": 3}], "recovery.survivors_save": survivors_save}
    with pytest.raises(RuntimeError):
        train(run, Line, settings | {"checkpoint.every_steps": 100 if survivors_save else 3}, ranks=2)
    events = "".join(path.read_text() for path in Run(run).events.glob("attempt-0001.rank-1.jsonl"))
    assert "the counter cannot be read" in events and 3 not in Run(run).checkpoint_steps()


class GrowsByItsGradient(Line):
    def after_step(self):
        if self.progress.step == 2:
            self.extra = nn.Parameter(self.weight.grad.clone())


def test_code_that_cannot_make_its_parameters_again_is_named(run):
    with pytest.raises(launcher.UserError, match=r"made parameters while it trained.*raised AttributeError"):
        train(run, GrowsByItsGradient, stops=[4])


def test_a_write_that_fails_beside_a_crash_is_reported_with_it(run, orders, monkeypatch):
    def fail_after_the_crash(self, *arguments, **keywords):
        orders.arrival("step-4")
        raise OSError("the file server has gone")

    monkeypatch.setattr(Checkpointer, "_publish", fail_after_the_crash)
    monkeypatch.setattr(Checkpointer, "raise_if_failed", lambda self: None)
    orders.give("step-4", "raise")
    settings = {"checkpoint.every_steps": 4, "validation.every_steps": 100, "recovery.checkpoints": False}
    with pytest.raises(ValueError, match="the toy broke"):
        launcher.Trainer(make_run(run, settings))()
    events = Run(run).rank_file(1, 0).read_text()
    assert "Saving has failed too: OSError: the file server has gone" in events


class MostlyFrozen(Line):
    def __init__(self, params):
        super().__init__(params)
        self.base = nn.Parameter(torch.ones(2**20), requires_grad=False)


@pytest.mark.slow
def test_parts_that_stay_for_an_unreadable_checkpoint_are_said_to(run):
    settings = {"job": named(MostlyFrozen), "checkpoint": {"every_steps": 2, "keep": 9}, "train.steps": 4}
    train(run, MostlyFrozen, settings)
    Run(run).checkpoint(2).write_bytes(b"PK")
    launcher.resume(run, {"train.steps": 6})
    assert "step-000000002.pt cannot be read" in notes(run) and any(Run(run).checkpoint_parts.iterdir())


def test_a_job_takes_no_name_beyond_those_that_it_has_published():
    """A new hook must not be a name that a user's module may have. So this list never grows."""
    own = {name for name in vars(launcher.Job) if not name.startswith("_")} - set(dir(nn.Module))
    data = {"check_data", "train_data", "val_data", "order_by", "collate"}
    assert own == data | {
        "Params",
        "changeable_params",
        "evaluator",
        "parameter_groups",
        "preview",
        "before_step",
        "after_step",
    }
