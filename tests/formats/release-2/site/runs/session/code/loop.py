import os
import random
import signal

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import launcher


class Network(nn.Module):
    """Its layers run in another order than they were made, so DDP regroups the gradients."""

    def __init__(self):
        super().__init__()
        self.last, self.first = nn.Linear(5, 1), nn.Linear(3, 5)
        self.middle = nn.Sequential(nn.BatchNorm1d(5), nn.Dropout(0.3), nn.Tanh())

    def forward(self, x):
        return self.last(self.middle(self.first(x)))


def main():
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(0)
    data = torch.randn(48, 4)
    model = nn.parallel.DistributedDataParallel(Network())
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.5)
    sampler = DistributedSampler(data)
    loader = DataLoader(data, 4, sampler=sampler)
    torch.manual_seed(rank), np.random.seed(rank), random.seed(rank)
    sums = {"loss": 0.0}
    session = launcher.Session(model=model, optimizer=optimizer, scheduler=scheduler, sums=sums)
    for epoch in session.epochs(3):
        sampler.set_epoch(epoch)
        for batch in session.batches(loader):
            x = batch[:, :3] * (1 + random.random() + np.random.rand() + sums["loss"] / 50)
            loss = (model(x) - batch[:, 3:]).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
            sums["loss"] += loss.item()
            session.log(loss=loss)
            if str(session.step + 1) == os.environ.get("STOP_AFTER"):
                signal.raise_signal(signal.SIGTERM)
        session.log(summed=sums["loss"])
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
