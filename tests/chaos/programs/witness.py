"""The model and data of all these programs, and what lets a test strike inside one and count its steps.

In the folder OUT, the file `epochs` says how long to train. An order is a file `ATTEMPT-POINT-RANK`.
"""

import os
import random
import signal
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn

OUT = Path(os.environ["OUT"])
ATTEMPT = os.environ.get("LAUNCHER_ATTEMPT")
RANK = next((int(os.environ[name]) for name in ("RANK", "LAUNCHER_RANK", "SLURM_PROCID") if name in os.environ), 0)
RANKS, ON_GPUS = int(os.environ["RANKS"]), os.environ["DEVICE"] == "cuda"
EPOCHS, STEPS_PER_EPOCH, BATCH = int((OUT / "epochs").read_text()), 13, 4  # the batch is one rank's
STEP_SECONDS = float(os.environ["STEP_SECONDS"])


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.last, self.first = nn.Linear(24, 1), nn.Linear(8, 24)
        self.middle = nn.Sequential(nn.BatchNorm1d(24), nn.Dropout(0.3), nn.Tanh())

    def forward(self, x):
        reach("forward" if self.training else "validate")
        guess = self.last(self.middle(self.first(x)))[:, 0]
        if guess.requires_grad:
            time.sleep(STEP_SECONDS)
            guess.register_hook(lambda _: reach("backward"))
        return guess


class Points(torch.utils.data.Dataset):
    """Those to train on draw from all three global generators."""

    def __init__(self, count=STEPS_PER_EPOCH * BATCH * RANKS, noise=0.1):
        self.x, self.noise = torch.randn(count, 8, generator=torch.Generator().manual_seed(count)), noise

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        x = self.x[index]
        if self.noise:
            reach("load")
            x = x + self.noise * (torch.rand(8) + random.random() + np.random.rand())
        return {"x": x, "labels": self.x[index, :3].sum().sin()}


def seed_all(seed):
    torch.manual_seed(seed), np.random.seed(seed), random.seed(seed)


def order_for(point):
    return OUT / f"{ATTEMPT}-{point}-{RANK}"


def reach(point):
    if (order := order_for(point)).exists():
        raise ValueError(order.read_text())


def finish(step):
    """So that the count of lost steps does not rest on launcher's own."""
    with (OUT / f"finished-{ATTEMPT}-{RANK}").open("a") as file:
        print(step, file=file)


def observe(**state):
    torch.save(state, OUT / f"final-{RANK}.pt")


def save_or_die_halfway(state, file, *words, save=torch.save, **options):
    save(state, file, *words, **options)
    path = file if isinstance(file, str | Path) else getattr(file, "name", None)
    if isinstance(path, str | Path) and order_for("write").exists():
        os.truncate(path, os.path.getsize(path) // 2)
        os.kill(os.getpid(), signal.SIGKILL)


torch.save = save_or_die_halfway
