"""A Job. A callback observes it, and the test gives it a batch of BATCH for each rank."""

import random

import numpy as np
import torch
from common import BATCH, STEPS_PER_EPOCH, Network, handicap, observe, points, ranks, reach

from launcher import Callback, Job, Output


class Augmented(torch.utils.data.Dataset):
    def __init__(self, count):
        self.points = points(count)

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        point = self.points[index]
        return point | {"x": point["x"] + 0.1 * (torch.rand(8) + random.random() + np.random.rand())}


class Regression(Job):
    def __init__(self, params):
        super().__init__(params)
        self.network = Network()

    def train_data(self):
        return Augmented(STEPS_PER_EPOCH * BATCH * ranks())

    def val_data(self):
        return {"points": points(12, seed=1)}

    def forward(self, batch):
        loss = (self.network(batch["x"]) - batch["labels"]).square().mean()
        if self.training:
            reach("forward", self.progress.step + 1)
        return Output({"fit": loss if self.training else loss + handicap(self.progress.step)})


class Observer(Callback):
    def on_validation_end(self, results):
        if results:
            observe(f"step-{self.progress.step}", weights=self.job.state_dict())

    def on_train_end(self):
        observe("final", weights=self.job.state_dict())
