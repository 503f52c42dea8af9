"""A script that knows nothing of launcher. It saves every four steps and at a TERM."""

import signal
import threading

import torch
import torch.distributed as dist
from common import BATCH, EPOCHS, RATE, STEPS_PER_EPOCH, Network, observe, out, points, rank, ranks, reach
from torch.utils.data import default_collate

told_to_stop = threading.Event()
signal.signal(signal.SIGTERM, lambda *_: told_to_stop.set())
dist.init_process_group("gloo")
torch.manual_seed(0)
network, step, stop = Network(), 0, False
model = torch.nn.parallel.DistributedDataParallel(network)
optimizer = torch.optim.AdamW(model.parameters(), RATE)
if (checkpoint := out() / "last.pt").exists():
    weights, moments, step = torch.load(checkpoint, weights_only=True)
    network.load_state_dict(weights)
    optimizer.load_state_dict(moments)

while step < EPOCHS * STEPS_PER_EPOCH and not stop:
    batch = default_collate(points(BATCH, seed := (step := step + 1) * ranks() + rank()))
    torch.manual_seed(seed)
    loss = (model(batch["x"]) - batch["labels"]).square().mean()
    print(f"step {step}: loss {loss.item():.3f}", flush=True)
    reach("forward", step)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    dist.all_reduce(votes := torch.tensor(int(told_to_stop.is_set())))
    stop = votes.item() > 0
    if rank() == 0 and (step % 4 == 0 or stop):
        torch.save((network.state_dict(), optimizer.state_dict(), step), out() / "partial")
        (out() / "partial").replace(checkpoint)
    dist.barrier()
observe("final", weights=network.state_dict(), moments=optimizer.state_dict()["state"])
dist.destroy_process_group()
