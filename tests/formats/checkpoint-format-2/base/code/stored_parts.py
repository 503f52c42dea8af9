import signal

import torch
from torch import nn

from launcher import Job, Output


class Points(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(torch.linspace(-1, 1, 60).view(20, 3))


class Stored(Job):
    def __init__(self, params):
        super().__init__(params)
        self.net = nn.Sequential(nn.Linear(3, 5).requires_grad_(False), nn.Tanh(), nn.Linear(5, 2))

    def train_data(self):
        return Points()

    def val_data(self):
        return {"points": Points()}

    def before_step(self):
        if self.progress.step == 2:
            signal.raise_signal(signal.SIGTERM)

    def forward(self, batch):
        return Output({"fit": (self.net(batch) - batch[:, :2]).square().mean()})
