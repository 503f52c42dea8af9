"""Time and peak memory of what could grow with a run's length or a sweep's size: as usual, and at ten times that.

Name some parts to measure only those, as in `python -m benchmarks.long_runs metrics logs`.

The time is that of a command with all its processes. A resume's is the least of three, and the first attempt after
`--from-step` would read all the metrics that it inherits.
"""

import contextlib
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

import launcher
from benchmarks.measure import print_table
from launcher.runs.directory import Run

ROUNDS = 3
RANKS = 4
NAMES = ("train/loss", "train/fit", "lr/default", "speed/samples_per_second", "speed/step_seconds", "speed/eta_seconds")

JOB = """
import torch

import launcher


class Numbers(torch.utils.data.Dataset):
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return torch.tensor([index / self.size])


class Line(launcher.Job):
    class Params(launcher.Job.Params):
        samples: int = 64

    def __init__(self, params):
        super().__init__(params)
        self.line = torch.nn.Linear(1, 1)

    def train_data(self):
        return Numbers(self.params.samples)

    def forward(self, batch):
        return launcher.Output({"fit": self.line(batch).square().mean()})
"""

SCRIPT = """
import sys

import psutil
import torch

import launcher


class Weights:
    def __init__(self):
        self.values = torch.ones(int(sys.argv[1]) // 4)

    def state_dict(self):
        return {"values": self.values}

    def load_state_dict(self, state):
        self.values.copy_(state["values"])
        print("private bytes more:", private_bytes() - before, flush=True)


def private_bytes():
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


torch.distributed.init_process_group("gloo")
weights = Weights()
before = private_bytes()
for step in launcher.Session(weights=weights).steps(int(sys.argv[2])):
    pass
"""

# A child's peak starts from its parent's size, so a small process stands between.
METER = """
import os, subprocess, sys
_, code, usage = os.wait4(subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL).pid, 0)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6)
sys.exit(code != 0)
"""


def cost(*words):
    """The CPU seconds of a command and all its children, and the peak MB of the largest of them."""
    command = [sys.executable, "-c", METER, sys.executable, "-m", "launcher", *map(str, words)]
    seconds, megabytes = map(float, subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.split())
    return seconds, megabytes


def cost_together(*words):
    """As `cost`, but with the peak of the sum of all its processes' resident memory."""
    command = psutil.Popen([sys.executable, "-m", "launcher", *map(str, words)], stdout=subprocess.DEVNULL)
    peak = 0
    while not (ended := os.wait4(command.pid, os.WNOHANG))[0]:
        with contextlib.suppress(psutil.NoSuchProcess):
            peak = max(peak, sum(each.memory_info().rss for each in (command, *command.children(recursive=True))))
        time.sleep(0.1)
    assert ended[1] == 0
    return ended[2].ru_utime + ended[2].ru_stime, peak / 1e6


def config(folder, **more):
    (folder / "line.py").write_text(JOB)
    optimizers = {"default": {"schedule": {"name": "constant"}}}
    return {"job": f"{folder}/line.py:Line", "train": {"steps": 20}, "optimizers": optimizers, **more}


def metrics(folder):
    for lines in (10, 100_000, 1_000_000):
        run = Run(launcher.submit(config(folder), local=True, run_dir=folder / f"lines-{lines}"))
        own = run.metrics.read_text()
        with run.metrics.open("w") as file:  # before the run's own lines, so that a resume keeps them
            for step in range(-lines, 0):
                print(json.dumps({"step": step, **{name: random.random() for name in NAMES}}), file=file)
            file.write(own)
        steps = range(21, 21 + ROUNDS)
        yield "`resume`", f"{lines:,} lines", *min(cost("resume", run.path, f"train.steps={each}") for each in steps)
        yield "`report`", f"{lines:,} lines", *cost("report", run.path)
        yield "`compare`", f"{lines:,} lines", *cost("compare", run.path)


def sweep(folder):
    first = launcher.submit(config(folder), local=True, run_dir=folder / "first")
    for size in (1000, 10_000):
        home = folder / f"sweep-{size}"
        for index in range(size):
            leave_out = shutil.ignore_patterns("tensorboard", "__pycache__")
            shutil.copytree(first, home / str(index), copy_function=os.link, ignore=leave_out)
        (home / "sweep.json").write_text(json.dumps({"format": 1, "runs": list(map(str, range(size)))}))
        words = ("resume", home, "train.steps=40", "--nodes=1", "--dry-run")
        yield "`resume --dry-run`, all its processes", f"{size:,} runs", *cost_together(*words)
        yield "`compare`", f"{size:,} runs", *cost("compare", home)


def logs(folder):
    run = Run(launcher.create(config(folder), run_dir=folder / "run"))
    for megabytes in (100, 1000):
        with run.rank_log(0).open("w") as file:
            file.writelines(("x" * 99 + "\n") * 10_000 for _ in range(megabytes))
        yield "`logs`", f"{megabytes:,} MB", *cost("logs", run.path)


def sampler(folder):
    for samples in (64, 10**7, 10**8, 10**9):
        run = launcher.create(config(folder, params={"samples": samples}), run_dir=folder / f"samples-{samples}")
        yield "A rank, for 20 steps", f"{samples:,} samples", *cost("worker", run)


def checkpoint(folder):
    (folder / "script.py").write_text(SCRIPT)
    for megabytes in (32, 320):
        run, command = folder / f"run-{megabytes}", [sys.executable, "script.py", str(megabytes * 10**6)]
        cost("run", "--local", f"--procs={RANKS}", f"--run-dir={run}", "--", *command, 1)
        cost("resume", run, f"command.words={json.dumps([*command, '2'])}")
        more = [int(line.split()[-1]) for line in Run(run).rank_log(1).read_text().splitlines() if "private" in line]
        yield f"Private memory that loading adds to each of {RANKS} ranks", f"{megabytes} MB", None, max(more) / 1e6


def main():
    parts = {part.__name__: part for part in (metrics, sweep, logs, sampler, checkpoint)}
    rows = []
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            for work, size, seconds, megabytes in parts[name](Path(folder)):
                rows.append((work, size, "" if seconds is None else f"{seconds:.1f}", f"{megabytes:.0f}"))
    print_table("long_runs", ("work", "size", "CPU seconds", "peak MB"), rows)


if __name__ == "__main__":
    main()
