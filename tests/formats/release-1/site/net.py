import os
import random
import signal

import numpy as np
import torch
from torch import nn

from launcher import Callback, Job, Output


class Points(torch.utils.data.Dataset):
    def __len__(self):
        return 61

    def __getitem__(self, index):
        return torch.tensor([index / 61, random.random(), np.random.rand(), torch.rand(()).item()])


class Net(Job):
    def __init__(self, params):
        super().__init__(params)
        self.layers = nn.Sequential(
            nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6), nn.Tanh(), nn.Dropout(0.25), nn.Linear(6, 1)
        )

    def train_data(self):
        return Points()

    def val_data(self):
        return {"points": Points()}

    def forward(self, batch):
        return Output({"fit": (self.layers(batch)[:, 0] - batch.sum(1)).square().mean()})

    def after_step(self):
        if str(self.progress.step) == os.environ.get("STOP_AFTER"):
            signal.raise_signal(signal.SIGTERM)


class Shrink(Callback):
    """Shrinks a weight by more at each call, so the result shows whether its state came back."""

    def __init__(self, rate):
        self.rate, self.calls = rate, 0

    def on_step_end(self):
        self.calls += 1
        self.job.layers[-1].weight.data.mul_(1 - self.rate * self.calls)

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]
