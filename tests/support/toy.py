"""A tiny job with every source of state that resume must get right, and points at which a test can step in.

A test leaves an order in the folder $TOY_ORDERS, named after a point: `start`, `step-N` (in the forward pass after N
finished steps), `sample`, `validation` or `write` (half-way through a checkpoint).
"""

import io
import json
import os
import random
import select
import signal
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import Dataset

from launcher import Job, Output


def reach(point):
    """Carries out the order for this point, if there is one for this process. Returns what it said to do."""
    path = Path(os.environ.get("TOY_ORDERS", "/nonexistent")) / point
    try:
        order = json.loads(path.read_text())
    except (OSError, ValueError):
        return None
    if order["node"]:
        if order["node"] != os.environ.get("SLURMD_NODENAME"):
            return None
    elif order["rank"] != (dist.get_rank() if dist.is_initialized() else 0):
        return None
    if order["once"]:
        path.unlink()
    if order["do"] == "await_signal":
        reader, writer = os.pipe2(os.O_NONBLOCK)
        signal.set_wakeup_fd(writer)
    arrived = path.with_suffix(".arrived")
    arrived.with_suffix(".partial").write_text(str(os.getpid()))
    arrived.with_suffix(".partial").replace(arrived)
    if order["do"] == "await_signal":
        while signal.SIGUSR2 not in signal.sigpending():  # a rank keeps that one blocked
            if select.select([reader], [], [], 0.02)[0] and set(os.read(reader, 64)) - {signal.SIGCONT, signal.SIGCHLD}:
                break
    elif order["do"] == "hold":
        while arrived.exists():
            time.sleep(0.02)
    elif order["do"] == "raise":
        raise ValueError(order["text"] or f"the toy broke at {point}")
    elif order["do"] == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    return order["do"]


def save_in_two_halves(state, file, save=torch.save, **options):
    if isinstance(getattr(file, "name", 0), int):  # the nameless file of the trial, or a tensor being pickled
        save(state, file, **options)
        return
    data = io.BytesIO()
    save(state, data)
    half = data.tell() // 2
    file.write(data.getvalue()[:half])
    file.flush()
    reach("write")
    file.write(data.getvalue()[half:])


class Points(Dataset):
    def __init__(self, size, augment, offset=0.0):
        generator = torch.Generator().manual_seed(size)
        self.x = torch.randn(size, 8, generator=generator) + offset
        self.y = self.x[:, :3].sum(1, keepdim=True).sin()
        self.deterministic = not augment

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        x = self.x[index]
        if torch.utils.data.get_worker_info():
            reach("sample")
        if not self.deterministic:
            x = x + 0.1 * torch.randn(8) + 0.1 * np.random.rand() + 0.1 * random.random()
        return {"x": x, "y": self.y[index], "index": index}


class Toy(Job):
    class Params(Job.Params):
        width: int = 24
        samples: int = 50
        val_samples: int = 11
        noisy: bool = True  # dropout and BatchNorm, whose results depend on how a batch is split
        pause: float = 0.0
        data: Path | None = None  # a file with a number that shifts the samples

    def __init__(self, params):
        super().__init__(params)
        noise = [nn.BatchNorm1d(params.width), nn.Dropout(0.3)] if params.noisy else []
        self.body = nn.Sequential(nn.Linear(8, params.width), *noise, nn.Tanh(), nn.Linear(params.width, params.width))
        self.head = nn.Linear(params.width, 1)
        if "LAUNCHER_ATTEMPT" in os.environ:
            torch.save = save_in_two_halves

    def train_data(self):
        reach("start")
        return Points(self.params.samples, True, float(self.params.data.read_text()) if self.params.data else 0.0)

    def val_data(self):
        return {"points": Points(self.params.val_samples, False)}

    def parameter_groups(self):
        return {"body": self.body.parameters(), "head": self.head.parameters()}

    def forward(self, batch):
        validation = "trial" if self.progress.step == 1 else "validation"
        order = reach(f"step-{self.progress.step}" if self.training else validation)
        time.sleep(self.params.pause)
        hidden = self.body(batch["x"] * (float("nan") if order == "nan" else 1))
        error = self.head(hidden) - batch["y"]
        losses = {"fit": error.square().mean(), "small": 0.01 * hidden.abs().mean()}
        if order == "infinite_term":
            losses["small"] = losses["small"] + float("inf")
        if order == "infinite_gradient":
            losses["small"] = losses["small"] + (0 * hidden).sum().sqrt()
        return Output(losses, metrics={"index": batch["index"].float().mean()}, predictions=error)

    def preview(self, batch, output):
        return {"errors": output.predictions.abs()[:, :, None].expand(-1, 4, 3)}
