"""A script whose optimizer is changed on resume, beside the same loop without a Session."""

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import launcher
from launcher import UserError
from tests.session.loops import NoSession
from tests.support.attempts import STOPPED, attempt, new_run, term
from tests.support.steering import change

SCHEDULERS = {
    "none": lambda optimizer, scale: None,
    "one cycle": lambda each, scale: lr_scheduler.OneCycleLR(each, [scale, scale / 2], 12, cycle_momentum=False),
    "warm-up and cosine": lambda each, scale: lr_scheduler.SequentialLR(
        each, [lr_scheduler.LinearLR(each, total_iters=6), lr_scheduler.CosineAnnealingLR(each, 6, scale / 100)], [6]
    ),
    "cyclic": lambda each, scale: lr_scheduler.CyclicLR(each, scale / 100, [scale, scale / 2], 2, cycle_momentum=False),
    "lambda": lambda each, scale: lr_scheduler.LambdaLR(each, lambda step: 1 / (1 + step)),
    "steps": lambda each, scale: lr_scheduler.StepLR(each, 3, 0.5),
}


def parts(kind, lr):
    model = nn.Linear(2, 1)
    nn.init.ones_(model.weight), nn.init.ones_(model.bias)
    groups = [{"params": [model.weight]}, {"params": [model.bias], "lr": lr / 2, "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, lr, weight_decay=0.1)
    return model, optimizer, SCHEDULERS[kind](optimizer, lr)


def loop(kind, stop_at=None, before_update=lambda step, optimizer: None, session=launcher.Session):
    model, optimizer, scheduler = parts(kind, 0.1)
    for step in session(model=model, optimizer=optimizer, scheduler=scheduler).steps(12):
        optimizer.zero_grad()
        model(torch.tensor([1.0, step])).square().sum().backward()
        before_update(step, optimizer)
        optimizer.step()
        if scheduler:
            scheduler.step()
        if step + 1 == stop_at:
            term()
    return model.state_dict()


@pytest.mark.parametrize("kind", SCHEDULERS)
@pytest.mark.slow
def test_it_goes_on_as_a_loop_that_had_the_new_settings(run, kind):
    _, twin, twins_scheduler = parts(kind, 0.03)

    def by_hand(step, optimizer):
        for group, new in zip(optimizer.param_groups, twin.param_groups, strict=True):
            if step >= 4:
                group.update(lr=new["lr"], betas=(0.5, 0.9))
        optimizer.param_groups[0]["weight_decay"] = 0.1 if step < 4 else 0.0 if step < 9 else 0.7
        twin.step()
        if twins_scheduler:
            twins_scheduler.step()

    assert attempt(new_run(run), loop, kind, 4) == STOPPED
    change(run, "optimizers.default={lr: 0.03, weight_decay: 0, betas: [0.5, 0.9]}")
    assert attempt(run, loop, kind, 7) == attempt(run, loop, kind, 9) == STOPPED
    change(run, "optimizers.default.weight_decay=0.7")
    torch.testing.assert_close(attempt(run, loop, kind), loop(kind, None, by_hand, NoSession), rtol=1e-6, atol=1e-7)
    changes = [(each["step"], each["key"].rpartition(".")[2]) for each in launcher.status(run)["changes"]]
    assert changes == [(4, "lr"), (4, "weight_decay"), (4, "betas"), (9, "weight_decay")]


def test_a_script_that_sets_the_rate_itself_is_not_steered_in_silence(run):
    def at(*steps):
        return lambda step, optimizer: step in steps and optimizer.param_groups[0].update(lr=0.5)

    assert attempt(new_run(run), loop, "none", 4) == STOPPED
    change(run, "optimizers.default.lr=0.03")
    with pytest.raises(UserError, match="has no effect, since the script sets it too"):
        attempt(run, loop, "none", None, at(4))
    attempt(run, loop, "none", None, at(8))
    assert "optimizers.default.lr no longer holds" in str(launcher.status(run)["attempts"][-1]["notes"])


def test_what_cannot_change_is_refused_before_the_queue(run):
    with pytest.raises(UserError, match="has not given an optimizer to a Session"):
        change(new_run(run), "optimizers.default.lr=1")
    attempt(run, loop, "none", 4)
    for word, message in [
        ("other.lr=1", "no such optimizer. Choose from: default"),
        ("default.momentum=0.5", "These can: betas, eps, lr, weight_decay"),
        ("default.lrr=1", "unknown key. Did you mean"),
        ("default.lr=-1", "does not fit"),
    ]:
        with pytest.raises(UserError, match=message):
            change(run, f"optimizers.{word}")


def test_several_optimizers_go_by_their_names(run):
    def two(stop_at=None):
        optimizers = {name: torch.optim.SGD([nn.Parameter(torch.zeros(1))], 0.1) for name in ("0", "1")}
        for step in launcher.Session(**optimizers).steps(3):
            if step == stop_at:
                term()
        return [each.param_groups[0]["lr"] for each in optimizers.values()]

    assert attempt(new_run(run), two, 0) == STOPPED
    change(run, "optimizers.1.lr=0.5")  # as Lightning's are named
    assert attempt(run, two) == [0.1, 0.5]
