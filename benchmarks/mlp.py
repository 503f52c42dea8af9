"""The tiny model that the loop benchmarks train, in every framework. It times itself, so all are timed alike."""

import statistics
import time
from itertools import pairwise

import torch
from torch import nn
from torch.utils.data import TensorDataset

from launcher import Job, Output

BATCH = 32  # per rank
WINDOW = 100  # steps; several of launcher's logging periods


def dataset():
    generator = torch.Generator().manual_seed(0)
    return TensorDataset(
        torch.randn(64_000, 64, generator=generator), torch.randint(10, (64_000,), generator=generator)
    )


def optimizer(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
        self.stamps = []

    def forward(self, batch):
        self.stamps.append(time.perf_counter())
        return nn.functional.cross_entropy(self.layers(batch[0]), batch[1])

    def report(self):
        marks = self.stamps[WINDOW::WINDOW]
        windows = [later - earlier for earlier, later in pairwise(marks)]
        print(f"\nseconds per step: {statistics.median(windows) / WINDOW}\n", flush=True)


class MlpJob(Job):
    class Params(Job.Params):
        draws: bool = False

    def __init__(self, params):
        super().__init__(params)
        self.mlp = MlpJob.model = Mlp()

    def train_data(self):
        data = dataset()
        data.deterministic = not self.params.draws
        return data

    def forward(self, batch):
        return Output({"cross_entropy": self.mlp(batch)})
