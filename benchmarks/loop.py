"""What the loop costs on a model so small that little else does, beside a bare loop and the peers."""

import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from itertools import count, islice
from pathlib import Path

STEPS = 800
ROUNDS = 5
TURNS, TURN_STEPS = 30, 200  # for the Session
RANKS = int(os.environ.get("WORLD_SIZE", 1))


def loader(sharded=True):
    from torch.utils.data import DataLoader, DistributedSampler

    from benchmarks import mlp

    data = mlp.dataset()
    order = {"sampler": DistributedSampler(data)} if RANKS > 1 and sharded else {"shuffle": True}
    return DataLoader(data, mlp.BATCH, **order)


def bare(folder):
    import torch

    from benchmarks import mlp

    wrapped = model = mlp.Mlp()
    if RANKS > 1:
        torch.distributed.init_process_group("gloo")
        wrapped = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = mlp.optimizer(model)
    for batch in islice(loader(), STEPS):
        optimizer.zero_grad()
        wrapped(batch).backward()
        optimizer.step()
    model.report()


def ours(folder):
    import launcher

    launcher.Trainer(folder)()
    sys.modules["benchmarks.mlp"].MlpJob.model.report()


def session(folder):
    """Takes turns with the bare loop in one process, since a few per cent would drown in the noise between two."""
    import torch

    import launcher
    from benchmarks import mlp

    wrapped = model = mlp.Mlp()
    if RANKS > 1:
        torch.distributed.init_process_group("gloo")
        wrapped = torch.nn.parallel.DistributedDataParallel(model)
    optimizer, batches = mlp.optimizer(model), loader()
    os.environ["LAUNCHER_RUN"] = f"{folder}-of-session"
    own = launcher.Session(model=wrapped, optimizer=optimizer)
    plain = (batch for _ in count() for batch in batches)
    through_session = (batch for _ in own.epochs() for batch in own.batches(batches))

    def seconds_of_a_turn(batches, log=None):
        start = time.process_time(), time.perf_counter()
        for batch in islice(batches, TURN_STEPS):
            optimizer.zero_grad()
            (loss := wrapped(batch)).backward()
            optimizer.step()
            if log:
                log(loss=loss)
        return time.process_time() - start[0], time.perf_counter() - start[1]

    turns = [(seconds_of_a_turn(plain), seconds_of_a_turn(through_session, own.log)) for _ in range(TURNS)]
    cells = [f"{1e6 * statistics.median(without[0] for without, _ in turns) / TURN_STEPS:.0f}"]
    for clock in (0, 1):
        low, middle, high = statistics.quantiles(with_it[clock] / without[clock] for without, with_it in turns)
        cells.append(f"{middle:.3f} ({low:.2f} to {high:.2f})")
    if os.environ.get("RANK", "0") == "0":  # which writes, and so pays the most
        print(f"\nresult: {'|'.join(cells)}\n", flush=True)


def lightning(folder):
    import lightning

    from benchmarks import mlp

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.mlp = mlp.Mlp()

        def training_step(self, batch):
            self.log("loss", loss := self.mlp(batch))
            return loss

        def configure_optimizers(self):
            return mlp.optimizer(self)

    options = {"accelerator": "cpu", "devices": RANKS, "default_root_dir": folder, "enable_progress_bar": False}
    lightning.Trainer(max_steps=STEPS, **options).fit(module := Module(), loader(sharded=False))
    module.mlp.report()


def accelerate(folder):
    from accelerate import Accelerator

    from benchmarks import mlp

    accelerator, model = Accelerator(cpu=True), mlp.Mlp()
    wrapped, optimizer, batches = accelerator.prepare(model, mlp.optimizer(model), loader(sharded=False))
    for batch in islice(batches, STEPS):
        optimizer.zero_grad()
        accelerator.backward(wrapped(batch))
        optimizer.step()
    model.report()


CONTENDERS = {
    "bare loop": bare,
    "launcher": ours,
    "launcher, seeding each sample": ours,
    **{name: run for name, run in (("accelerate", accelerate), ("lightning", lightning)) if find_spec(name)},
}


def result_of(name, ranks):
    from benchmarks.mlp import BATCH
    from benchmarks.runs import make_run

    with tempfile.TemporaryDirectory() as scratch:
        folder = make_run(
            Path(scratch) / "run",
            job="benchmarks.mlp:MlpJob",
            params={"draws": "seeding" in name},
            train={"batch_size": BATCH * ranks, "steps": STEPS, "device": "cpu"},
        )
        torchrun = [
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--local-addr=127.0.0.1",
            f"--nproc-per-node={ranks}",
        ]
        command = [sys.executable, *(torchrun if ranks > 1 else []), "-m", "benchmarks.loop", name, folder]
        done = subprocess.run(
            command,
            capture_output=True,
            text=True,
            env=os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"},
        )
    assert done.returncode == 0, done.stderr
    return re.search(r"(?:seconds per step|result): (.+)", done.stdout)[1]


def session_cost():
    from benchmarks.measure import print_table

    rows = [(ranks, *result_of("session", ranks).split("|")) for ranks in (1, 2)]
    print_table("Session's cost (target: 1.05)", ("ranks", "CPU us a bare step", "CPU ratio", "wall ratio"), rows)


def loop_cost():
    from benchmarks.measure import print_table

    rows = []
    for ranks in (1, 2):
        rounds = [{name: float(result_of(name, ranks)) for name in CONTENDERS} for _ in range(ROUNDS)]
        for name in CONTENDERS:
            ratios = sorted(each[name] / each["bare loop"] for each in rounds)
            microseconds = 1e6 * statistics.median(each[name] for each in rounds)
            rows.append(
                (
                    ranks,
                    name,
                    f"{microseconds:.0f}",
                    f"{statistics.median(ratios):.2f}",
                    f"{ratios[0]:.2f} to {ratios[-1]:.2f}",
                )
            )
    print_table(
        "Loop cost (targets: 1.15 on one rank, 1.2 on two)", ("ranks", "loop", "us a step", "ratio", "range"), rows
    )


if __name__ == "__main__":
    match sys.argv[1:]:
        case [name, folder]:
            (CONTENDERS | {"session": session})[name](folder)
        case ["session"]:
            session_cost()
        case _:
            loop_cost()
            session_cost()
