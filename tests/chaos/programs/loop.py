"""A hand-written loop with a Session. Outside a run, that only counts."""

import math
import os

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, default_collate
from witness import BATCH, EPOCHS, ON_GPUS, RANK, Network, Points, finish, observe, reach, seed_all

import launcher


def main():
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if ON_GPUS else torch.device("cpu")
    if ON_GPUS:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if ON_GPUS else "gloo")
    seed_all(0)
    network = Network().to(device)
    model = DistributedDataParallel(network)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 50)
    seed_all(RANK)
    sampler = DistributedSampler(points := Points())
    loader = DataLoader(points, BATCH, sampler=sampler, num_workers=1, persistent_workers=True)
    held_out = default_collate([*Points(11, noise=0)])

    def loss_of(module, batch):
        return (module(batch["x"].to(device)) - batch["labels"].to(device)).square().mean()

    best, total = math.inf, 0.0
    session = launcher.Session(model=model, optimizer=optimizer)
    for epoch in session.epochs(EPOCHS):
        sampler.set_epoch(epoch)
        model.train()
        for batch in session.batches(loader):
            loss = loss_of(model, batch)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            reach("update")
            scheduler.step()
            total += loss.item()
            session.log(loss=loss)
            finish(session.step + 1)
        model.eval()
        with torch.no_grad():
            best = min(best, loss_of(network, held_out).item())
    observe(weights=network.state_dict(), moments=optimizer.state_dict()["state"], variables=[best, total])
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
