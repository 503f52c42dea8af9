"""One process, with checkpoints of its own. It knows nothing of launcher.

launcher run --gpus 1 -- python examples/plain.py --out {run}
"""

import argparse
import signal
import threading
from pathlib import Path

import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--out", type=Path, default=Path("out"))
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--lr", type=float, default=1e-2)
args = parser.parse_args()

# Without this it still works, and repeats the steps since its last periodic checkpoint.
told_to_stop = threading.Event()
signal.signal(signal.SIGTERM, lambda *_: told_to_stop.set())

torch.manual_seed(0)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1)).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)

args.out.mkdir(parents=True, exist_ok=True)
checkpoint, step = args.out / "last.pt", 0
if checkpoint.exists():
    state = torch.load(checkpoint, map_location=device, weights_only=True)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    step = state["step"]
print(f"starting from step {step}")

while step < args.steps and not told_to_stop.is_set():
    x = torch.randn(32, 8, generator=torch.Generator().manual_seed(step)).to(device)
    loss = (model(x) - x.sum(1, keepdim=True).sin()).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    step += 1
    if step % 10 == 0:
        print(f"step {step}: loss {loss.item():.4f}")
    if step % 25 == 0 or step == args.steps or told_to_stop.is_set():
        partial = checkpoint.with_suffix(".partial")  # a kill must not leave half a checkpoint
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, partial)
        partial.replace(checkpoint)
