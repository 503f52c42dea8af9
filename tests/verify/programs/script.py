"""A script that saves by itself, into a fixed folder. Its argument names a fault to plant."""

import argparse
import signal
import threading
from pathlib import Path

import torch

parser = argparse.ArgumentParser()
parser.add_argument("fault")
parser.add_argument("--out", type=Path, default=Path("out"))
args = parser.parse_args()
told_to_stop = threading.Event()
if args.fault != "no_handler":
    signal.signal(signal.SIGTERM, lambda *_: told_to_stop.set())

torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.AdamW(model.parameters())
args.out.mkdir(exist_ok=True)
path, step = args.out / "last.pt", 0
if path.exists() and args.fault != "starts_over":
    with torch.serialization.safe_globals([argparse.Namespace, type(path)]):
        state = torch.load(path, weights_only=True)
    model.load_state_dict(state["model"])
    if args.fault != "no_optimizer":
        optimizer.load_state_dict(state["optimizer"])
    step = state["step"]

while step < 100_000 and not told_to_stop.is_set():
    inputs = torch.randn(8, 4, generator=torch.Generator().manual_seed(step))
    optimizer.zero_grad()
    (model(inputs) - inputs.sum(1, keepdim=True)).square().mean().backward()
    optimizer.step()
    step += 1
    if step % 5 == 0 or told_to_stop.is_set():
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step, "args": args}, path)
