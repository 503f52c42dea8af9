"""What the loop costs on a model so small that little else does, beside a bare loop and the peers.

All train with the same dataset, model and optimizer, and otherwise with their default settings.

The model is an MLP of 64-128-10, with batch 32 a rank, fused AdamW and no workers. A figure is the geometric mean of
the rounds' ratios, with its interval over ten starts. `python -m benchmarks.loop 1` measures one rank alone.
"""

import logging
import os
import statistics
import sys
import warnings
from functools import partial
from importlib import import_module
from importlib.util import find_spec

import torch
import torch._dynamo  # every optimizer imports it, so it is imported once, before the forks
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import launcher
from benchmarks.measure import print_table
from benchmarks.runs import make_shared_run
from benchmarks.turns import ratio, take_turns, tick

BATCH = 32  # per rank
TURN_STEPS = 40  # two of launcher's logging periods
ROUNDS = {1: 12, 2: 8}  # by the number of ranks
FOR_EVER = 10**6
PEERS = [name for name in ("accelerate", "lightning") if find_spec(name)]


class Points(Dataset):
    def __init__(self):
        generator = torch.Generator().manual_seed(0)
        self.x, self.y = torch.randn(64_000, 64, generator=generator), torch.randint(10, (64_000,), generator=generator)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index], self.y[index]


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))

    def forward(self, batch):
        tick()
        return nn.functional.cross_entropy(self.layers(batch[0]), batch[1])


class MlpJob(launcher.Job):
    class Params(launcher.Job.Params):
        deterministic: bool

    def __init__(self, params):
        super().__init__(params)
        self.mlp = Mlp()

    def train_data(self):
        points = Points()
        points.deterministic = self.params.deterministic
        return points

    def forward(self, batch):
        return launcher.Output({"cross_entropy": self.mlp(batch)})


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)


def plain_parts():
    model, points = Mlp(), Points()
    if "RANK" not in os.environ:
        return model, adamw(model), DataLoader(points, BATCH, shuffle=True)
    torch.distributed.init_process_group("gloo")
    loader = DataLoader(points, BATCH, sampler=DistributedSampler(points))
    return nn.parallel.DistributedDataParallel(model), adamw(model), loader


def bare(folder):
    model, optimizer, loader = plain_parts()
    while True:
        for batch in loader:
            optimizer.zero_grad()
            model(batch).backward()
            optimizer.step()


def with_job(folder, deterministic):
    settings = {
        "job": "benchmarks.loop:MlpJob",
        "params": {"deterministic": deterministic},
        "train": {"batch_size": BATCH * ranks(), "steps": FOR_EVER, "device": "cpu"},
    }
    logging.disable(logging.INFO)  # a line each 15 seconds
    launcher.Trainer(make_shared_run(folder / "run", **settings))()


def with_session(folder):
    logging.disable(logging.INFO)
    model, optimizer, loader = plain_parts()
    os.environ["LAUNCHER_RUN"] = str(folder / "run")
    session = launcher.Session(model=model, optimizer=optimizer)
    for _ in session.epochs():
        for batch in session.batches(loader):
            optimizer.zero_grad()
            (loss := model(batch)).backward()
            optimizer.step()
            session.log(loss=loss)


def with_accelerate(folder):
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True), Mlp()
    model, optimizer, loader = accelerator.prepare(model, adamw(model), DataLoader(Points(), BATCH, shuffle=True))
    while True:
        for batch in loader:
            optimizer.zero_grad()
            accelerator.backward(model(batch))
            optimizer.step()


def with_lightning(folder):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.mlp = Mlp()

        def training_step(self, batch):
            self.log("loss", loss := self.mlp(batch))
            return loss

        def configure_optimizers(self):
            return adamw(self)

    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    options = {"accelerator": "cpu", "devices": ranks(), "default_root_dir": folder, "enable_progress_bar": False}
    lightning.Trainer(max_steps=FOR_EVER, **options).fit(Module(), DataLoader(Points(), BATCH, shuffle=True))


def ranks():
    return int(os.environ.get("WORLD_SIZE", 1))


LOOPS = {
    "bare": bare,
    "bare, again": bare,  # shows what the method can resolve
    "Job": partial(with_job, deterministic=False),
    "Job, deterministic dataset": partial(with_job, deterministic=True),
    "Session": with_session,
    **{name: globals()[f"with_{name}"] for name in PEERS},
}


def main(rank_counts):
    for name in (*PEERS, "launcher.job.loop", "launcher.session", "tensorboard.compat.proto.event_pb2"):
        import_module(name)
    for count in rank_counts:
        turns = take_turns(LOOPS, count, TURN_STEPS, ROUNDS[count])
        cpu, wall = ({name: [turn[clock] for turn in turns[name]] for name in turns} for clock in (0, 1))
        peer = "accelerate" if "accelerate" in turns else "bare"
        rows = [
            (
                name,
                f"{1e6 * statistics.median(cpu[name]):.0f}",
                *(ratio(clock[name], clock[other]) for other in ("bare", peer) for clock in (cpu, wall)),
            )
            for name in turns
        ]
        columns = ("loop", "CPU us a step", "CPU, of bare", "wall, of bare", f"CPU, of {peer}", f"wall, of {peer}")
        print_table(f"On {count} rank(s)", columns, rows)


if __name__ == "__main__":
    main([int(count) for count in sys.argv[1:]] or ROUNDS)
