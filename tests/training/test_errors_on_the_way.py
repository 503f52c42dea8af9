"""No error is swallowed on the way to or from a checkpoint."""

import errno
import os
import signal

import pytest
import torch
import torch.distributed as dist
from torch import nn

import launcher
from launcher.core import checkpoints
from launcher.core.checkpointer import Checkpointer
from launcher.runs.directory import Run
from tests.support.extras import Line
from tests.support.ranks import started_ranks
from tests.support.runs import LINE, make_run
from tests.support.training import named, notes, train
from tests.support.waiting import wait_until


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
    with pytest.raises(launcher.UserError, match=r"removed extra while it trained.*raised AttributeError"):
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


class WritesLateAndThenNot(Line):
    """Rank 1 writes its shards of step 3 only once step 5 has ended, and fails at those of step 6."""

    class Params(Line.Params):
        how: str = ""

    def __init__(self, params):
        super().__init__(params)
        del self.weight
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))

    def forward(self, batch):
        return launcher.Output(
            {"fit": self.layers[1](self.layers[0](batch[0][:, None].expand(-1, 4) / 9)).sin().mean()}
        )

    def after_step(self):
        def late(value, file, save=torch.save):
            wait_until(lambda: self.progress.step >= 5, "the loop to go on")
            if self.progress.step < 6 or "-000000006-" not in str(file.name):
                return save(value, file)
            if self.params.how == "die":
                os.kill(os.getpid(), signal.SIGKILL)
            raise OSError(errno.EDQUOT, "Disk quota exceeded")

        if self.progress.step == 2 and self.params.how and dist.get_rank() == 1:
            torch.save = late


@pytest.mark.slow
@pytest.mark.parametrize("how", ["die", "raise"])
def test_shards_are_written_beside_the_loop_and_count_only_once_all_are_there(run, tmp_path, how):
    settings = {"job": named(WritesLateAndThenNot), "checkpoint.every_steps": 3, "optimizers.default.name": "adamw"}
    settings |= {"recovery.checkpoints": False}
    make_run(run, settings | {"train.parallel": "fsdp", "params.how": how}, LINE)
    with started_ranks(run, 2) as processes:
        wait_until(lambda: not any(process.is_alive() for process in processes), "both ranks to end")
    assert Run(run).checkpoint_steps() == [3]
    assert ("quota" in Run(run).rank_file(1, 0).read_text()) == (how == "raise")
    whole = train(tmp_path / "whole", WritesLateAndThenNot, settings)
    ours, theirs = (checkpoints.load(Run(each).checkpoint(3)) for each in (run, whole))
    checkpoints.join_parts(ours, Run(run).checkpoints, ["model", "optimizers"])
    torch.testing.assert_close(dict(ours["model"]), dict(theirs["model"]))
    torch.testing.assert_close(*(each["optimizers"]["default"]["optimizer"]["state"] for each in (ours, theirs)))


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
