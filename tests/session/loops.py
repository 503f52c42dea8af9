"""Training loops as people write them. Each returns all that must not depend on where it was interrupted."""

import os
import random

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import launcher
from tests.support.attempts import term
from tests.support.toy import Points


class NoSession:
    """The oracle: with it, a loop is plain PyTorch."""

    def __init__(self, **objects):
        self.step = 0

    steps = epochs = range

    def batches(self, loader):
        return loader

    def log(self, **values):
        pass


class Network(nn.Module):
    """Its layers run in another order than they were made, which DDP's regrouping notices."""

    def __init__(self):
        super().__init__()
        self.last, self.first = nn.Linear(16, 1), nn.Linear(8, 16)
        self.middle = nn.Sequential(nn.BatchNorm1d(16), nn.Dropout(0.3), nn.Tanh())

    def forward(self, x):
        return self.last(self.middle(self.first(x)))


class Parts:
    def __init__(self, stop_at, stop_rank=0, wrap=lambda model: model, accumulate=1):
        self.rank = int(os.environ.get("RANK", 0))
        self.stop_at, self.accumulate = stop_at if self.rank == stop_rank else None, accumulate
        torch.manual_seed(0)
        self.network = Network()
        self.model = wrap(self.network)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.05)
        self.scheduler = torch.optim.lr_scheduler.OneCycleLR(self.optimizer, 0.05, total_steps=100)
        self.scaler = torch.amp.GradScaler("cpu", growth_interval=3)
        self.notes, self.own = {"steps": 0, "seen": []}, np.random.default_rng(self.rank)
        torch.manual_seed(self.rank), np.random.seed(self.rank), random.seed(self.rank)

    def session(self, plain, **more):
        names = ("model", "optimizer", "scheduler", "scaler", "notes", "own")
        return (NoSession if plain else launcher.Session)(**{name: getattr(self, name) for name in names}, **more)

    def train(self, session, x, y):
        self.notes["steps"] += 1
        if self.notes["steps"] == self.stop_at:
            term()
        if self.notes["steps"] == 4 and self.model is self.network:  # DDP allows no such thing
            self.network.first.requires_grad_(False)
            self.network.middle[0].eval()
        loss = (self.model(x + np.random.rand() + random.random() + self.own.random()) - y).square().mean()
        self.scaler.scale(loss).backward()
        if self.notes["steps"] % self.accumulate == 0:
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.scheduler.step()
            self.optimizer.zero_grad()
        session.log(loss=loss)

    def result(self):
        return {
            "model": dict(self.network.state_dict()),
            "optimizer": self.optimizer.state_dict()["state"],
            "numbers": [self.scaler.get_scale(), self.scheduler.get_last_lr(), self.notes, torch.rand(())],
        }


def in_steps(stop_at=None, plain=False, total=9, **options):
    parts = Parts(stop_at, **options)
    session = parts.session(plain)
    for _ in session.steps(total):
        parts.train(session, torch.randn(4, 8), torch.randn(4, 1))
    return parts.result()


def with_ddp(stop_at=None, plain=False, **options):
    dist.init_process_group("gloo")
    return in_steps(stop_at, plain, wrap=DistributedDataParallel, **options)


def with_endless_loader(stop_at=None, plain=False):
    parts = Parts(stop_at)
    loader = StatefulDataLoader(Points(12, True), 4, shuffle=True)
    session = parts.session(plain, loader=loader)

    def for_ever():
        while True:
            yield from loader

    for _, batch in zip(session.steps(9), for_ever(), strict=False):
        parts.notes["seen"] += batch["index"].tolist()
        parts.train(session, batch["x"], batch["y"])
    return parts.result()


def seeded(seed):
    return torch.Generator().manual_seed(seed)


NOISY, FIXED = Points(12, True), Points(12, False)
# Each makes what the script loops over, from the loader of the epoch before.
LOADERS = {
    "shuffled": lambda old, epoch: old or DataLoader(NOISY, 4, shuffle=True),
    "own generator": lambda old, epoch: old or DataLoader(NOISY, 4, shuffle=True, generator=seeded(1)),
    "new each epoch": lambda old, epoch: DataLoader(NOISY, 4, shuffle=True, generator=seeded(epoch)),
    "random subset": lambda old, epoch: DataLoader(NOISY, 4, sampler=torch.randperm(12).tolist()),
    "started iterator": lambda old, epoch: iter(DataLoader(NOISY, 4, shuffle=True)),
    "stateful": lambda old, epoch: old or StatefulDataLoader(NOISY, 4, shuffle=True, generator=seeded(1)),
    "sharded": lambda old, epoch: old or DataLoader(NOISY, 2, sampler=DistributedSampler(NOISY)),
    "hidden generator": lambda old, epoch: old or Hidden(),
}


class Hidden:
    def __init__(self):
        self.loader = DataLoader(FIXED, 4, shuffle=True, generator=seeded(1))

    def __iter__(self):
        return iter(self.loader)


def in_epochs(kind, stop_at=None, plain=False, epochs=3, **options):
    if kind == "sharded":
        dist.init_process_group("gloo")
        options["wrap"] = DistributedDataParallel
    parts, loader = Parts(stop_at, **options), None
    session = parts.session(plain)
    for epoch in session.epochs(epochs):
        parts.notes["tops"] = parts.notes.get("tops", 0) + 1  # like `lr *= 0.1` at the top of an epoch
        loader = LOADERS[kind](loader, epoch)
        if kind == "sharded":
            loader.sampler.set_epoch(epoch)
        for batch in session.batches(loader):
            parts.notes["seen"] += batch["index"].tolist()
            parts.train(session, batch["x"], batch["y"])
        parts.notes["ends"] = parts.notes.get("ends", 0) + 1
        session.log(validation=torch.rand(()))
    return parts.result()


def assert_same(result, expected):
    assert not isinstance(result, Exception | str), result
    torch.testing.assert_close(result, expected, rtol=0, atol=0)
