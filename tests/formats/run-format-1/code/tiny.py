import os
import random
import signal

import numpy as np
import torch

from launcher import Job, Output


class Numbers(torch.utils.data.Dataset):
    def __len__(self):
        return 13

    def __getitem__(self, index):
        return torch.tensor([index / 13, random.random(), np.random.rand(), torch.rand(()).item()])


class Tiny(Job):
    def __init__(self, params):
        super().__init__(params)
        self.line = torch.nn.Linear(4, 1)

    def train_data(self):
        return Numbers()

    def val_data(self):
        return {"numbers": Numbers()}

    def forward(self, batch):
        return Output({"fit": (self.line(batch + torch.rand(4)) - 1).square().mean()})

    def after_step(self):
        if str(self.progress.step) in os.environ.get("STOP_AFTER", "").split():
            signal.raise_signal(signal.SIGTERM)
