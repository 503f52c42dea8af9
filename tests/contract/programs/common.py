"""The model and the data of every program, and the little that lets a test disturb and observe one.

OUT is a folder for what a program observes. FAULTS lists what happens to it, each once, as WHAT:RANK:POINT:STEP.
"""

import os
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

EPOCHS, STEPS_PER_EPOCH = 3, 5
BATCH = int(os.environ.get("BATCH", 4))  # one rank's
RATE = 2**-5  # halving a power of two rounds nothing


def rank():
    return torch.distributed.get_rank() if torch.distributed.is_initialized() else int(os.environ.get("RANK", 0))


def ranks():
    return int(os.environ["RANKS"])


def on_gpus():
    return os.environ["DEVICE"] == "cuda"


class Network(nn.Module):
    """Its layers run in another order than they were made, so DDP regroups the gradients after its first pass."""

    def __init__(self, width=16):
        super().__init__()
        self.last, self.first = nn.Linear(width, 1), nn.Linear(8, width)
        self.middle = nn.Sequential(nn.BatchNorm1d(width), nn.Dropout(0.3), nn.Tanh())

    def forward(self, x):
        return self.last(self.middle(self.first(x)))[:, 0]


def points(count, seed=0):
    rows = torch.randn(count, 8, generator=torch.Generator().manual_seed(seed))
    return [{"x": row, "labels": row[:3].sum()} for row in rows]


def handicap(step):
    """Added to a validation's loss, it makes the first epoch's the best."""
    return 100.0 * (step > STEPS_PER_EPOCH)


def out():
    return Path(os.environ["OUT"])


def on_cpu(value):
    if isinstance(value, dict):
        return {key: on_cpu(each) for key, each in value.items()}
    if isinstance(value, torch.Tensor):
        return (value.full_tensor() if hasattr(value, "full_tensor") else value).detach().to("cpu", copy=True)
    return value


def observe(name, **values):
    torch.save(on_cpu(values), out() / f"{name}-{rank()}.pt")
    (out() / f"process-{rank()}").write_text(str(os.getpid()))


def halve_the_rate_after(step):
    """What `resume optimizers.default.lr=HALF` must amount to, for AdamW."""

    def scale(optimizer, factor, updates_done):
        if any(state["step"] >= updates_done for state in optimizer.state.values()):
            for group in optimizer.param_groups:
                group["lr"] *= factor

    register_optimizer_step_pre_hook(lambda optimizer, *_: scale(optimizer, 0.5, step))
    register_optimizer_step_post_hook(lambda optimizer, *_: scale(optimizer, 2, step + 1))


def reach(point, step):
    """The program is at that point of a step, whose numbers start at 1."""
    if point == "forward":
        FORWARDS.append(step)
        with (out() / f"steps-{rank()}").open("a") as file:
            print(step, file=file)
    for fault in os.environ.get("FAULTS", "").split():
        what, *place = fault.split(":")
        if place == [str(rank()), point, str(step)] and not (out() / fault).exists():
            (out() / fault).write_text(str(os.getpid()))
            if os.environ.get("STANDBYS") and what.startswith(("kill", "raise")):
                await_standbys()
            HAPPENINGS[what]()


def await_standbys():
    """Notes their ids. An attempt gets none before its first update."""

    def is_ours(process):
        with suppress(psutil.Error):
            return process.name() == "standby" and process.environ()["LAUNCHER_RUN"] == os.environ["LAUNCHER_RUN"]

    while UPDATES and len(found := [each.pid for each in psutil.process_iter() if is_ours(each)]) < ranks():
        time.sleep(0.3)
    with (out() / "standbys").open("a") as file:
        print(*found if UPDATES else (), file=file)


def fail():
    raise RuntimeError("a bad sample")


def stall_the_gpus():
    if on_gpus():
        Path(os.environ["STANDIN_LOG"], "stalled").touch()


def term_to_every_process():
    """From outside, as SLURM sends it. A loader's worker takes its own parent's TERM quietly."""
    everyone = [psutil.Process(), *psutil.Process().children(recursive=True)]
    subprocess.run(["sh", "-c", 'kill -TERM "$@"', "sh", *(str(each.pid) for each in everyone)], check=True)
    time.sleep(1)  # the rest of a step, in which they die if they are going to


def die_once_saved():
    while not list(Path(os.environ["LAUNCHER_RUN"]).glob("checkpoints/step-*.pt")):
        time.sleep(0.05)
    signal.raise_signal(signal.SIGKILL)


HAPPENINGS = {
    "term": lambda: signal.raise_signal(signal.SIGTERM),
    "usr2": lambda: signal.raise_signal(signal.SIGUSR2),
    "term-all": term_to_every_process,
    "kill": lambda: signal.raise_signal(signal.SIGKILL),
    "kill-once-saved": die_once_saved,
    "raise": fail,
    "freeze": lambda: (stall_the_gpus(), signal.raise_signal(signal.SIGSTOP)),
    "hang": lambda: (stall_the_gpus(), time.sleep(600)),
    "dawdle": lambda: time.sleep(3),
}

FORWARDS, UPDATES = [], []
if ":optimizer:" in os.environ.get("FAULTS", ""):
    register_optimizer_step_post_hook(lambda *_: reach("optimizer", FORWARDS[-1]))
if os.environ.get("STANDBYS"):
    register_optimizer_step_post_hook(lambda *_: UPDATES.append(None))

if "HALVE_AFTER" in os.environ:
    halve_the_rate_after(int(os.environ["HALVE_AFTER"]))
