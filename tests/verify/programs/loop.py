"""A loop with a Session, which accumulates gradients and validates. Its argument names a fault to plant."""

import itertools
import os
import sys
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import launcher

FAULT = sys.argv[1]


class Average:
    def __init__(self):
        self.value, self.count = torch.zeros(()), 0

    def add(self, loss):
        self.count += 1
        self.value += (loss.detach() - self.value) / self.count

    def state_dict(self):
        return {"value": self.value, "count": self.count}

    def load_state_dict(self, state):
        self.value = state["value"]
        if FAULT != "dropped_key":
            self.count = state["count"]


CALLS = itertools.count(1)
NOISE = np.random.default_rng()


def difficulty():
    return min(1.0, next(CALLS) / 100)


def scale():
    if FAULT == "iterator":
        return difficulty()
    if FAULT == "file":
        with open("seen.txt", "a") as file:
            file.write("x")
        return 1 / len(Path("seen.txt").read_text())
    if FAULT == "clock":
        return time.time() % 1
    if FAULT == "own_generator":
        return NOISE.random()
    return np.random.rand() if FAULT == "unseeded" else 1.0


def main():
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if ranks > 1:
        dist.init_process_group("gloo")
    torch.manual_seed(0)
    points = torch.randn(24 * ranks, 4)
    data = TensorDataset(points, points.sum(1, keepdim=True))
    loader = DataLoader(data, 4, sampler=(sampler := DistributedSampler(data, ranks, rank)))
    network = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.1), nn.Linear(8, 1))
    model = nn.parallel.DistributedDataParallel(network) if ranks > 1 else network
    optimizer, average = torch.optim.AdamW(model.parameters()), Average()
    session = launcher.Session(model=model, optimizer=optimizer, average=average)
    for epoch in session.epochs(1000):
        sampler.set_epoch(epoch)
        for inputs, wanted in session.batches(loader):
            loss = nn.functional.mse_loss(model(inputs), wanted)
            (loss * scale()).backward()
            if session.step % 2:
                optimizer.step()
                optimizer.zero_grad()
            average.add(loss * (difficulty() if FAULT == "last_rank" and rank == ranks - 1 else 1))
            session.log(loss=loss, now=time.time())
        with torch.no_grad():
            session.log(error=network.eval()(points).mean())
        network.train()


main()
