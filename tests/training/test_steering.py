"""A Job whose settings change on resume, beside a plain loop that changes them at the same step."""

import math

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import TensorDataset

import launcher
from launcher import Job, Output, UserError
from tests.support.ranks import complete_on_ranks, train_on_ranks
from tests.support.runs import EXTRAS, LINE, assert_same_bits, make_run
from tests.support.steering import change
from tests.support.training import column, named, weights

pytestmark = pytest.mark.filterwarnings("ignore:Detected call")

STEPS, CHANGE = 12, 5
SAMPLES = torch.linspace(-1, 2, 12).reshape(12, 1)


class Curve(Job):
    class Params(Job.Params):
        target: float = 1.0
        width: int = 3

    changeable_params = ("target",)

    def __init__(self, params):
        super().__init__(params)
        self.weight = nn.Parameter(torch.linspace(1, 2, params.width))

    def train_data(self):
        return TensorDataset(SAMPLES)

    def val_data(self):
        return {"flat": TensorDataset(SAMPLES)}

    def forward(self, batch):
        loss = (self.weight * batch[0] - self.params.target).square().mean()
        return Output({"fit": loss if self.training else torch.ones(())})


class Halving(lr_scheduler.LRScheduler):
    def get_lr(self):
        return [rate / 2 ** (self.last_epoch // 4) for rate in self.base_lrs]


def following(make, every=1, warmup=0):
    """The rate of each step under one of torch's schedules."""

    def rates(lr):
        optimizer = torch.optim.SGD([nn.Parameter(torch.zeros(1))], lr)
        scheduler, found = make(optimizer, lr), []
        for step in range(1, STEPS + 1):
            found.append(optimizer.param_groups[0]["lr"] * min(1, step / (warmup or 1)))
            optimizer.step()
            if step % every == 0:
                scheduler.step()
        return found

    return rates


def cosine_after_warmup(lr):
    return [lr / 2, lr] + [0.01 + (lr - 0.01) * (1 + math.cos(math.pi * step / 10)) / 2 for step in range(10)]


SCHEDULES = {
    "constant": ({"name": "constant", "warmup_steps": 8}, lambda lr: [lr * min(1, n / 8) for n in range(1, 13)]),
    "one_cycle": (
        {"name": "one_cycle"},
        following(lambda each, lr: lr_scheduler.OneCycleLR(each, lr, STEPS, pct_start=0.15, cycle_momentum=False)),
    ),
    "cosine": ({"name": "cosine", "warmup_steps": 2, "eta_min": 0.01}, cosine_after_warmup),
    "multi_step": (
        {"name": "multi_step", "milestones": [3, 9], "warmup_steps": 2},
        following(lambda each, lr: lr_scheduler.MultiStepLR(each, [3, 9]), warmup=2),
    ),
    "exponential by epoch": (
        {"name": "exponential", "gamma": 0.5, "interval": "epoch"},
        following(lambda each, lr: lr_scheduler.ExponentialLR(each, 0.5), every=3),
    ),
    "wsd": ({"name": "wsd", "decay_steps": 4}, lambda lr: [lr] * 9 + [lr * 0.75, lr * 0.5, lr * 0.25]),
    "restarts": (
        {"name": "torch.optim.lr_scheduler.CosineAnnealingWarmRestarts", "T_0": 4},
        following(lambda each, lr: lr_scheduler.CosineAnnealingWarmRestarts(each, 4)),
    ),
    "plateau": (
        {"name": "torch.optim.lr_scheduler.ReduceLROnPlateau", "monitor": "val/flat/loss", "patience": 1},
        lambda lr: [lr] * 6 + [lr / 10] * 4 + [lr / 100] * 2,  # a validation every two steps, and none is better
    ),
    "own": ({"name": named(Halving)}, following(lambda each, lr: Halving(each))),
}


def plain_loop(kind, settings_at, target_at=lambda step: 1.0, steps=STEPS):
    weight = nn.Parameter(torch.linspace(1, 2, 3))
    optimizer = kind([weight], **settings_at(0))
    for step in range(steps):
        optimizer.param_groups[0].update(settings_at(step))
        optimizer.zero_grad()
        (weight * SAMPLES[step % 3 * 4 :][:4] - target_at(step)).square().mean().backward()
        optimizer.step()
    return weight.detach()


def settings(optimizer, stops):
    return {
        "job": named(Curve),
        "train": {"steps": STEPS, "order": "fixed"},
        "validation.every_steps": 2,
        "optimizers.default": optimizer,
        "callbacks": [{"name": f"{EXTRAS}:StopAt", "steps": stops}],
    }


def go_on(run):
    with pytest.raises(SystemExit, match="75"):
        launcher.Trainer(run)()


def steered(run, optimizer, *changes):
    """It is stopped for the change, and once more after it."""
    make_run(run, settings(optimizer, [CHANGE, 7]), LINE)
    go_on(run)
    change(run, *(f"optimizers.default.{each}" for each in changes))
    go_on(run)
    launcher.Trainer(run)()
    return run


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_new_rate_holds_from_its_step_under_every_schedule(run, name):
    schedule, rates_for = SCHEDULES[name]
    steered(run, {"name": "sgd", "lr": 0.1, "momentum": 0.5, "schedule": schedule}, "lr=0.04")
    rates = rates_for(0.1)[:CHANGE] + rates_for(0.04)[CHANGE:]
    assert column(run, "lr/default") == pytest.approx(rates, rel=1e-9)
    expected = plain_loop(torch.optim.SGD, lambda step: {"lr": rates[step], "momentum": 0.5})
    torch.testing.assert_close(weights(run)["weight"], expected, rtol=1e-6, atol=0)
    assert launcher.status(run)["changes"] == [
        {"step": CHANGE, "key": "optimizers.default.lr", "before": 0.1, "after": 0.04}
    ]


@pytest.mark.parametrize(
    ("kind", "before", "after"),
    [
        (torch.optim.AdamW, {"weight_decay": 0.01, "betas": [0.9, 0.999]}, {"weight_decay": 0.5, "betas": [0.5, 0.8]}),
        (torch.optim.Adam, {"eps": 1e-8}, {"eps": 0.1}),
        (torch.optim.SGD, {"momentum": 0}, {"momentum": 0.9}),
        (torch.optim.RMSprop, {"alpha": 0.99, "momentum": 0.5}, {"alpha": 0.5, "momentum": 0.1}),
    ],
)
def test_other_settings_change_and_the_state_is_kept(run, kind, before, after):
    steered(run, {"name": kind.__name__.lower(), **before}, *(f"{key}={value}" for key, value in after.items()))
    expected = plain_loop(kind, lambda step: {"lr": 0.1, **(before if step < CHANGE else after)})
    torch.testing.assert_close(weights(run)["weight"], expected, rtol=1e-5, atol=1e-7)


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_every_rank_takes_the_change(run, parallel):
    make_run(run, settings({"name": "adamw"}, [CHANGE]) | {"train.parallel": parallel}, LINE)
    train_on_ranks(run, 2)
    change(run, "optimizers.default.lr=0.04")
    complete_on_ranks(run, 2)
    expected = plain_loop(torch.optim.AdamW, lambda step: {"lr": 0.1 if step < CHANGE else 0.04})
    torch.testing.assert_close(weights(run)["weight"], expected, rtol=1e-5, atol=1e-7)


def test_a_plateau_keeps_its_reductions(run):
    schedule = SCHEDULES["plateau"][0] | {"patience": 0, "factor": 0.5}
    steered(run, {"lr": 0.1, "schedule": schedule}, "lr=0.04")
    assert column(run, "lr/default")[3:7] == pytest.approx([0.1, 0.05, 0.02, 0.01])


@pytest.mark.parametrize("first", [{"name": "wsd", "decay_steps": 3}, {"name": "constant"}])
def test_a_run_that_is_extended_before_its_decay_is_one_that_was_long_from_the_start(tmp_path, run, first):
    schedule = {"name": "wsd", "decay_steps": 3, "warmup_steps": 2, "decay": "cosine", "min_lr": 0.02}
    make_run(run, settings({"schedule": first | {"warmup_steps": 2}}, [9]), LINE)
    go_on(run)
    change(run, "train.steps=16", *(f"optimizers.default.schedule.{key}={value}" for key, value in schedule.items()))
    launcher.Trainer(run)()
    long = make_run(tmp_path / "long", settings({"schedule": schedule}, []) | {"train.steps": 16}, LINE)
    launcher.Trainer(long)()
    assert_same_bits(run, long)
    assert column(run, "lr/default") == pytest.approx([0.05, *[0.1] * 13, 0.08, 0.04])


@pytest.mark.parametrize(
    ("optimizer", "word", "message"),
    [
        ({}, "default.name=adam", "name cannot change"),
        ({}, "default.nesterov=true", "These can: lr, weight_decay"),
        ({}, "other.lr=1", "no such group. Choose from: default"),
        ({}, "default.schedule.name=cosine", "followed the old schedule"),
        ({"schedule": {"name": "one_cycle", "max_lr": 1}}, "default.lr=1", "Change schedule.max_lr instead"),
    ],
)
def test_what_cannot_change_is_refused(run, optimizer, word, message):
    with pytest.raises(UserError, match=message):
        change(make_run(run, settings(optimizer, []), LINE), f"optimizers.{word}")


@pytest.mark.parametrize(
    ("schedule", "word", "message"),
    [
        ({"name": "one_cycle", "cycle_momentum": True}, "momentum=0.1", "the schedule cycles it"),
        (SCHEDULES["plateau"][0] | {"min_lr": 0.05}, "lr=0.001", "below the schedule's min_lr"),
    ],
)
def test_a_change_that_the_schedule_would_undo_is_refused(run, schedule, word, message):
    with pytest.raises(UserError, match=message):
        steered(run, {"name": "sgd", "lr": 0.1, "schedule": schedule}, word)


@pytest.mark.slow
@pytest.mark.long
def test_resume_changes_a_declared_param_and_extends_a_completed_run(cli, run):
    make_run(run, settings({"schedule": {"name": "wsd", "decay_steps": 2}}, []) | {"params.target": 1.0}, LINE)
    launcher.Trainer(run)()
    done = cli("resume", run, "train.steps=16", "params.target=3", "optimizers.default.lr=0.05")
    assert "began its decay after step 10, so its rate will jump" in done.stderr
    rates = [0.1] * 11 + [0.05] * 4 + [0.025]
    expected = plain_loop(torch.optim.SGD, lambda step: {"lr": rates[step]}, lambda step: 1 + 2 * (step >= 12), 16)
    torch.testing.assert_close(weights(run)["weight"], expected, rtol=1e-6, atol=0)
    shown = cli("status", run).stdout
    assert "12    params.target: 1.0 -> 3.0\n" in shown and "12    optimizers.default.lr: 0.1 -> 0.05\n" in shown
    refused = cli("resume", run, "train.steps=20", "params.width=4", check=False)
    assert "params.width cannot change from 3 to 4 on resume: the job does not list it" in refused.stderr
