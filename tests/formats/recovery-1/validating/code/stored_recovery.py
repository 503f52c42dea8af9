"""Fails once after step 3, and is stopped once in the middle of its last validation."""

import os
import signal

import torch
from torch.utils.data import TensorDataset
from torchmetrics import MeanMetric

from launcher import Job, Output


class Errors(MeanMetric):
    def update(self, batch, output):
        super().update(output.predictions)

    def compute(self):
        return {"error": super().compute()}


class Stored(Job):
    def __init__(self, params):
        super().__init__(params)
        self.net = torch.nn.Sequential(torch.nn.BatchNorm1d(1), torch.nn.Linear(1, 1))

    def train_data(self):
        return TensorDataset(torch.arange(24.0)[:, None])

    def val_data(self):
        return {"same": self.train_data()}

    def evaluator(self, name):
        return Errors()

    def forward(self, batch):
        errors = (self.net(batch[0]) - batch[0] / 10).square()
        if os.environ.get("FAULT") == "error" and self.progress.step == 3:
            raise ValueError("a bad sample")
        if not self.training and self.progress.step == 6:
            assert batch[0][0] >= 12 or os.environ.get("FAULT") != "none", "this batch was done already"
            if os.environ.get("FAULT") == "stop" and batch[0][0] == 8:
                signal.raise_signal(signal.SIGTERM)
        return Output({"fit": errors.mean()}, predictions=errors)
