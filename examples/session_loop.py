"""A loop of one's own, with a Session.

launcher run --nodes 2 -- python examples/session_loop.py
torchrun --standalone --nproc-per-node 2 examples/session_loop.py
python examples/session_loop.py
"""

import argparse
import os
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import launcher

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=5)
parser.add_argument("--workers", type=int, default=1)
parser.add_argument("--pause", type=float, default=0.0, help="seconds per step, to leave time for an interruption")
args = parser.parse_args()

rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
device = torch.device("cpu")
if torch.cuda.is_available():
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    torch.cuda.set_device(device)
if ranks > 1:
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

torch.manual_seed(0)
points = torch.randn(512, 8)
targets = points[:, :3].sum(1, keepdim=True).sin()
sampler = DistributedSampler(data := TensorDataset(points, targets), ranks, rank)
loader = DataLoader(data, batch_size=16, sampler=sampler, num_workers=args.workers)

network = nn.Sequential(nn.Linear(8, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 1)).to(device)
model = DistributedDataParallel(network) if ranks > 1 else network
optimizer = torch.optim.AdamW(model.parameters())
scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=args.epochs * len(loader))
torch.manual_seed(1 + rank)

session = launcher.Session(model=model, optimizer=optimizer, scheduler=scheduler)
for epoch in session.epochs(args.epochs):
    sampler.set_epoch(epoch)
    for inputs, wanted in session.batches(loader):
        loss = nn.functional.mse_loss(model(inputs.to(device)), wanted.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        session.log(loss=loss)
        time.sleep(args.pause)

if rank == 0:
    with torch.no_grad():
        error = (network.eval()(points.to(device)).cpu() - targets).abs().mean()
    session.log(final_error=error)
    print(f"Mean error after {session.step} steps: {error:.3f}")
if ranks > 1:
    dist.destroy_process_group()
