"""A script that knows nothing of launcher. It saves every 20 steps and at a TERM, and resumes only when told to."""

import argparse
import signal
import threading
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import default_collate
from witness import BATCH, EPOCHS, OUT, RANK, RANKS, STEPS_PER_EPOCH, Network, Points, finish, observe, reach, seed_all

parser = argparse.ArgumentParser()
parser.add_argument("--resume", type=Path)
args, _ = parser.parse_known_args()

told_to_stop = threading.Event()
signal.signal(signal.SIGTERM, lambda *_: told_to_stop.set())
dist.init_process_group("gloo")
seed_all(0)
network, points, step, stop = Network(), Points(), 0, False
model = torch.nn.parallel.DistributedDataParallel(network)
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
if args.resume:
    state = torch.load(args.resume, weights_only=True)
    network.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    step = state["step"]

while step < EPOCHS * STEPS_PER_EPOCH and not stop:
    seed_all(step * RANKS + RANK)
    batch = default_collate([points[index] for index in torch.randint(len(points), (BATCH,))])
    loss = (model(batch["x"]) - batch["labels"]).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    reach("update")
    finish(step := step + 1)
    print(f"step {step}: loss {loss.item():.4f}", flush=True)
    dist.all_reduce(votes := torch.tensor(int(told_to_stop.is_set())))
    stop = votes.item() > 0
    if RANK == 0 and (step % 20 == 0 or stop):
        torch.save({"model": network.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, OUT / "partial")
        (OUT / "partial").replace(OUT / f"checkpoint-{step}.pt")
dist.barrier()
observe(weights=network.state_dict(), moments=optimizer.state_dict()["state"])
dist.destroy_process_group()
