"""A DDP script as written for torchrun, with checkpoints of its own. It knows nothing of launcher.

launcher run --nodes 2 --gpus 8 -- python examples/ddp.py --out {run}

launcher run --nodes 2 --gpus 8 --per-node -- torchrun --nnodes {nodes} --nproc-per-node {ranks_per_node} \\
    --node-rank {node_rank} --master-addr {master_addr} --master-port {master_port} examples/ddp.py --out {run}
"""

import argparse
import os
import signal
import threading
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def train(args, device):
    told_to_stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: told_to_stop.set())
    rank, ranks = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)
    model = DistributedDataParallel(nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1)).to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)

    args.out.mkdir(parents=True, exist_ok=True)
    checkpoint, step = args.out / "last.pt", 0
    if checkpoint.exists():
        state = torch.load(checkpoint, map_location=device, weights_only=True)
        model.module.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        step = state["step"]
    if rank == 0:
        print(f"starting from step {step}")

    stop = False
    while step < args.steps and not stop:
        x = torch.randn(32, 8, generator=torch.Generator().manual_seed(step * ranks + rank)).to(device)
        loss = (model(x) - x.sum(1, keepdim=True).sin()).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        step += 1
        if rank == 0 and step % 10 == 0:
            print(f"step {step}: loss {loss.item():.4f}")

        # The signal reaches the ranks at different moments, and they must all leave after the same step.
        votes = torch.tensor(int(told_to_stop.is_set()), device=device)
        dist.all_reduce(votes)
        stop = votes.item() > 0
        if rank == 0 and (step % 25 == 0 or step == args.steps or stop):
            partial = checkpoint.with_suffix(".partial")  # a kill must not leave half a checkpoint
            torch.save({"model": model.module.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, partial)
            partial.replace(checkpoint)
    dist.barrier()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--out", type=Path, default=Path("out"))
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--lr", type=float, default=1e-2)

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    train(parser.parse_args(), device)
    dist.destroy_process_group()
