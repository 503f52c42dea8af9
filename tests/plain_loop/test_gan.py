"""A job's own step: a small GAN with a gradient penalty, against a plain loop."""

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import launcher
from launcher import Job, Output, UserError
from tests.support.extras import Line
from tests.support.runs import LINE, assert_same_bits
from tests.support.training import column, named, train, weights

STEPS, BATCH = 6, 7


def networks():
    torch.manual_seed(0)
    return [nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, out)).double() for out in (2, 1)]


def points():
    """Each real point comes with its noise, so that the losses do not depend on how a batch is split."""
    real, noise, blend = torch.rand(3, 3 * BATCH, 2, generator=torch.Generator().manual_seed(1)).double()
    return TensorDataset(real + 2, noise, blend[:, :1])


def critic_loss(critic, real, fake, blend):
    between = (blend * real + (1 - blend) * fake).detach().requires_grad_()
    [slope] = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
    return critic(fake).mean() - critic(real).mean() + 10 * (slope.norm(dim=1) - 1).square().mean()


class Gan(Job):
    def __init__(self, params):
        super().__init__(params)
        self.generator, self.critic = networks()

    def train_data(self):
        return points()

    def parameter_groups(self):
        return {"default": self.generator.parameters(), "critic": self.critic.parameters()}

    def training_step(self, batch, step):
        real, noise, blend = batch
        fake = self.generator(noise)
        losses = {"critic": critic_loss(self.critic, real, fake, blend)}
        step.optimize("critic", losses["critic"])
        if self.progress.step % 2:
            losses["generator"] = -self.critic(fake).mean()
            step.optimize("default", losses["generator"])
        return Output(losses)


def train_plainly():
    generator, critic = networks()
    optimizers = {
        generator: torch.optim.SGD(generator.parameters(), 0.1),
        critic: torch.optim.Adam(critic.parameters(), 0.05, eps=1e-3),
    }
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizers[critic], 0.9)
    losses = []

    def update(network, loss):
        network.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1)
        optimizers[network].step()

    for step in range(STEPS):
        real, noise, blend = points()[step % 3 * BATCH : (step % 3 + 1) * BATCH]
        losses.append(critic_loss(critic, real, generator(noise).detach(), blend))
        update(critic, losses[-1])
        if step % 2:
            update(generator, -critic(generator(noise)).mean())
        schedule.step()
    return nn.ModuleDict({"generator": generator, "critic": critic}), [loss.item() for loss in losses]


SETTINGS = {
    "train": {"batch_size": BATCH, "steps": STEPS, "order": "fixed", "clip_grad_norm": 1},
    "optimizers.critic": {"name": "adam", "lr": 0.05, "eps": 1e-3, "schedule": {"name": "exponential", "gamma": 0.9}},
}


@pytest.mark.parametrize("ranks", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_a_gan_trains_as_in_a_plain_loop_and_resumes_exactly(tmp_path, ranks):
    run = train(tmp_path / "stopped", Gan, SETTINGS, ranks, stops=[3])
    plain, losses = train_plainly()
    torch.testing.assert_close(weights(run), plain.state_dict())
    assert column(run, "train/critic") == pytest.approx(losses) and len(column(run, "train/generator")) == 3
    assert_same_bits(run, train(tmp_path / "straight", Gan, SETTINGS, ranks))


class Twice(Line):
    """Its second loss is NaN in the first step, and shows whether it sees the first update through autocast."""

    def __init__(self, params):
        super().__init__(params)
        self.first = nn.Linear(1, 1, bias=False)
        nn.init.zeros_(self.first.weight)

    def parameter_groups(self):
        return {"default": [self.weight], "first": self.first.parameters()}

    def training_step(self, batch, step):
        step.optimize("first", self.first(torch.ones(1, 1)).sum())
        after = self.first(torch.ones(1, 1)).sum()
        step.optimize("default", self.weight * (1 if self.progress.step else torch.nan))
        return Output(metrics={"after": after})


def test_each_update_is_checked_alone_and_seen_by_the_next_loss(run):
    first = {"name": "sgd", "lr": 1, "schedule": {"name": "constant"}}
    train(run, Twice, {"optimizers.first": first, "train": {"steps": 3, "precision": "bf16"}})
    assert column(run, "train/after") == [-1, -2, -3] and column(run, "train/skipped_steps") == [1]
    assert weights(run)["weight"].item() == pytest.approx(-0.2)


class Disagreeing(Twice):
    def training_step(self, batch, step):
        step.optimize(["first", "default"][torch.distributed.get_rank()], self.weight + self.first.weight.sum())


@pytest.mark.slow
def test_ranks_that_update_different_groups_are_stopped(run):
    with pytest.raises(RuntimeError, match=r"UserError: Only some ranks called step.optimize"):
        train(run, Disagreeing, {"optimizers.first": {}}, ranks=2)


@pytest.mark.slow
def test_accumulation_is_refused_before_the_queue(run):
    with pytest.raises(UserError, match="training_step cannot accumulate"):
        launcher.create(LINE, {"job": named(Gan), **SETTINGS, "train.micro_batch_size": 2}, run_dir=run)
