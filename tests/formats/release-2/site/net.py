import os
import random
import signal

import numpy as np
import torch
from torch import nn

from launcher import Callback, Job, Output


class Points(torch.utils.data.Dataset):
    def __len__(self):
        return 37

    def __getitem__(self, index):
        return torch.tensor([index / 37, random.random(), np.random.rand(), torch.rand(()).item()])


class Net(Job):
    def __init__(self, params):
        super().__init__(params)
        self.layers = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Tanh(), nn.Dropout(0.25), nn.Linear(5, 1))
        self.noise = torch.Generator().manual_seed(5)

    def train_data(self):
        return Points()

    def val_data(self):
        return {"points": Points()}

    def forward(self, batch):
        target = batch.sum(1) + (torch.randn(len(batch), generator=self.noise) if self.training else 0)
        return Output({"fit": (self.layers(batch)[:, 0] - target).square().mean()})

    def after_step(self):
        if str(self.progress.step) == os.environ.get("STOP_AFTER"):
            signal.raise_signal(signal.SIGTERM)


class Total(Callback):
    """Sums this rank's own inputs, and feeds the sum back, so the result shows whether each rank got its own."""

    total = 0.0

    def on_train_start(self):
        self.job.layers[0].register_forward_pre_hook(self.shift)

    def shift(self, layer, inputs):
        if not layer.training:
            return None
        self.total += inputs[0].sum().item()
        return inputs[0] * (1 + self.total / 500)

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]
