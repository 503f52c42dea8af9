"""What an interruption costs: the pause for a checkpoint, the time from a signal to a durable one, and a restart.

The pause is the time for which the loop is blocked; with no core to spare, the write slows the next step as well. The
signal comes at the start of a long step, on one rank. Several ranks vote before their last backward pass, so there a
signal that comes during it waits for the next step.
"""

import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import Dataset

from benchmarks.measure import ROUNDS, print_table, ratio
from benchmarks.runs import CONSTANT, make_run
from launcher import Job, Output
from launcher.config.schema import Train
from launcher.core.attempt import RankAttempt
from launcher.core.placement import Placement
from launcher.core.rank import Rank
from launcher.core.registry import Scope
from launcher.core.signals import StopSignals
from launcher.core.world import World
from launcher.job.data.sampler import StepSampler
from launcher.runs.directory import Run

SCENES = 487_000
ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}

BARE_START = """
import os, sys, time, torch
torch.distributed.init_process_group("gloo", f"file://{sys.argv[1]}/store", rank=int(sys.argv[2]), world_size=2)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
model(torch.ones(8)).sum().backward()
print(time.time(), flush=True)
os._exit(0)
"""


def layers(count, width):
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(count)))


class Ones(Dataset):
    def __init__(self, width):
        self.width = width

    def __len__(self):
        return SCENES

    def __getitem__(self, index):
        return torch.ones(self.width)


class Timed(Job):
    """Prints the time at the end of each step. 150 layers of 298 make 160 MB and 1,200 tensors with AdamW's state."""

    class Params(Job.Params):
        layers: int = 1
        width: int = 8
        pause: float = 0.0

    def __init__(self, params):
        super().__init__(params)
        self.net = layers(params.layers, params.width)

    def train_data(self):
        return Ones(self.params.width)

    def forward(self, batch):
        time.sleep(self.params.pause)
        return Output({"size": self.net(batch).square().mean()})

    def after_step(self):
        print("step ended", time.time())


def timed(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def checkpoint_pause(folder, width=298, device="cpu"):
    model = layers(150, width).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    model(torch.ones(width, device=device)).sum().backward()
    optimizer.step()
    attempt = RankAttempt(Run(make_run(folder / "pause")), StopSignals(), Placement("alone"))
    attempt.open(world := World())
    world.device = next(model.parameters()).device
    rank = Rank(attempt, world, "a benchmark")
    rank.register("model", model, Scope.REPLICATED)
    rank.register("optimizers", optimizer, Scope.REPLICATED)
    rank.begin(ROUNDS, survivors_save=False)

    def state(step):
        return {"step": step, "model": model.state_dict(), "optimizers": optimizer.state_dict()}

    def passes():
        model(torch.ones(256, width, device=device)).sum().backward()

    def plain():
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
            torch.save(state(0), file)
            file.flush()
            os.fsync(file.fileno())

    pauses, saves = [], []
    for rank.step in range(ROUNDS + 1):
        pause = timed(rank.save)
        passes()  # part of the copy runs beside them, and the update waits for what is left of it
        pauses.append(pause + timed(rank.before_update))
        rank.checkpointer.wait()
        saves.append(timed(plain))
    return pauses, saves


class Running:
    """A local run on its way, started by the real command."""

    def __init__(self, run, *arguments):
        self.log = run / "logs" / "rank-0.log"
        self.earlier = 0
        self.earlier = len(self.step_ends())
        self.started = time.time()
        self.process = subprocess.Popen(
            [sys.executable, "-m", "launcher", *map(str, arguments)], env=ENVIRONMENT, stdout=subprocess.DEVNULL
        )

    def step_ends(self, at_least=0):
        while True:
            lines = self.log.read_text().split("\n")[:-1] if self.log.exists() else []
            ends = [float(line.split()[-1]) for line in lines if line.startswith("step ended")][self.earlier :]
            if len(ends) >= at_least:
                return ends
            assert self.process.poll() is None, self.log.read_text()
            time.sleep(0.1)

    def stop(self):
        self.process.send_signal(signal.SIGTERM)
        self.process.wait()


def new_run(path, ranks, **params):
    train = {"batch_size": 64, "device": "cpu"}
    return make_run(
        path,
        job="benchmarks.recovery:Timed",
        params=Timed.Params(**params).model_dump(),
        train=train,
        optimizers=CONSTANT,
        resources={"local": True, "procs": ranks},
    )


def signal_to_checkpoint(folder):
    """Returns the delays and the steps' lengths. The signal comes at the start of a step, which is the worst case."""
    run = new_run(folder / "signal", 1, layers=150, width=298, pause=1.0)
    delays, steps = [], []
    for _ in range(ROUNDS):
        running = Running(run, "resume", run)
        ends = running.step_ends(at_least=3)
        before, sent = set(Run(run).checkpoint_steps()), time.time()
        running.process.send_signal(signal.SIGTERM)
        while set(Run(run).checkpoint_steps()) <= before:
            time.sleep(0.005)
        delays.append(time.time() - sent)
        steps.append(ends[-1] - ends[-2])
        running.process.wait()
    return delays, steps


def bare_start(folder):
    with tempfile.TemporaryDirectory(dir=folder) as store:
        start = time.time()
        ranks = [
            subprocess.Popen([sys.executable, "-c", BARE_START, store, rank], env=ENVIRONMENT, stdout=subprocess.PIPE)
            for rank in "01"
        ]
        return max(float(rank.communicate()[0]) for rank in ranks) - start


def restart(folder, depth):
    """From typing `resume` to the end of the first new step, on two ranks, `depth` steps into the epoch."""
    run = new_run(folder / f"depth-{depth}", 2, pause=0.0)
    running = Running(run, "resume", run)
    running.step_ends(at_least=1)
    running.stop()
    newest = Run(run).checkpoint(Run(run).checkpoint_steps()[-1])
    state = torch.load(newest, weights_only=True)
    state["step"] = depth
    ours, bare = [], []
    for _ in range(ROUNDS):
        for path in Run(run).checkpoints.iterdir():
            path.unlink()
        torch.save(state, Run(run).checkpoint(depth))
        running = Running(run, "resume", run)
        ours.append(running.step_ends(at_least=1)[0] - running.started)
        running.stop()
        bare.append(bare_start(folder))
    return ours, bare


def sampler_start(samples, ranks):
    def start():
        sampler = StepSampler(range(samples), Train(batch_size=1024), ranks - 1, ranks)
        sampler.start_step = 5 * sampler.steps_per_epoch - 1
        next(iter(sampler))

    return statistics.median(timed(start) for _ in range(ROUNDS))


def row(work, seconds, references, reference, target):
    against = f"{ratio(seconds, references, digits=2)} of {reference} ({statistics.median(references):.2f} s)"
    return work, f"{statistics.median(seconds):.3f}", against, target


def main():
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (first, *pauses), (_, *writes) = checkpoint_pause(folder)
        delays, steps = signal_to_checkpoint(folder)
        limits = [step + write for step, write in zip(steps, writes, strict=True)]
        rows = [
            row("Pause for a 160 MB checkpoint", pauses, writes, "a synced torch.save", 0.125),
            ("  the first of an attempt", f"{first:.3f}", "", ""),
            row("Signal to durable checkpoint", delays, limits, "a step and a write", 1),
        ]
        for depth in (1, SCENES // 64 - 10):
            work = f"Restart to first new step, {depth} steps in"
            rows.append(row(work, *restart(folder, depth), "a bare DDP start", 1.3))
    for samples, ranks in ((SCENES // 10, 8), (SCENES, 8), (SCENES, 1024)):
        rows.append(
            (f"Sampler start, {samples:,} samples, {ranks} ranks", f"{sampler_start(samples, ranks):.4f}", "", "")
        )
    print_table("Recovery", ("work", "seconds", "ratio", "target"), rows)


if __name__ == "__main__":
    main()
