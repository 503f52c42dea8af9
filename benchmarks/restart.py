"""From a killed rank to the next step, on two local ranks: with launcher in its three ways, and with torchrun.

All run at their defaults, and take turns. Each step sleeps, as the host does while a GPU works.
"""

import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.measure import print_table
from launcher.runs.standby import NAME

KILLS, RANKS = 4, 2
TARGET = 0.4

NOTE = """
def note_step():
    with open("diary", "a") as diary:
        print(time.time(), os.getpid(), torch.distributed.get_rank(), file=diary)
"""

MODEL = f"""
import os
import time

import torch
import torch.distributed as dist
{NOTE}
store, rank, ranks = next(dist.rendezvous("env://"))
# torchrun's store outlives a restart, and the last start's addresses in it would fail this one.
store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.AdamW(model.parameters())

def train_step():
    time.sleep(0.05)
    optimizer.zero_grad()
    model(torch.randn(4, 4)).square().mean().backward()
    optimizer.step()
    note_step()
"""

SCRIPT = f"""{MODEL}
done = 0
if os.path.exists("last.pt"):
    weights, moments, done = torch.load("last.pt")
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)
for step in range(done, 10**6):
    train_step()
    if rank == 0 and step % 10 == 0:
        torch.save((model.state_dict(), optimizer.state_dict(), step + 1), "partial")
        os.replace("partial", "last.pt")
"""

SESSION = f"""import launcher{MODEL}
session = launcher.Session(model=model, optimizer=optimizer)
for step in session.steps(10**6):
    train_step()
"""

JOB = f"""
import os
import time

import torch

import launcher
{NOTE}
class Line(launcher.Job):
    def __init__(self, params):
        super().__init__(params)
        self.model = torch.nn.Linear(4, 1)

    def train_data(self):
        return torch.utils.data.TensorDataset(torch.ones(800, 4))

    def forward(self, batch):
        time.sleep(0.05)
        return launcher.Output({{"size": self.model(batch[0]).square().mean()}})

    def after_step(self):
        note_step()
"""

CONFIG = "job: train.py:Line\ntrain: {batch_size: 8, steps: 1000000, workers: 0}"
TORCHRUN = "torch.distributed.run --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"
HERE = f"--local --procs {RANKS} --run-dir run"
WAYS = {
    "torchrun --max-restarts": (SCRIPT, f"{TORCHRUN} --max-restarts={KILLS} --nproc-per-node={RANKS} train.py"),
    "An unchanged script": (SCRIPT, f"launcher run {HERE} -- {sys.executable} train.py"),
    "A Session": (SESSION, f"launcher run {HERE} -- {sys.executable} train.py"),
    "A Job": (JOB, f"launcher submit job.yaml {HERE}"),
}


class Training:
    def __init__(self, folder, source, words):
        (folder / "train.py").write_text(source)
        (folder / "job.yaml").write_text(CONFIG)
        self.diary, self.has_standbys = folder / "diary", words.startswith("launcher")
        self.diary.touch()
        environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self.process = psutil.Popen([sys.executable, "-m", *words.split()], cwd=folder, env=environment, **quiet)
        self.killed = set()

    def first_steps(self):
        """Waits for each rank of a new start to finish a step. Gives the time and the process, by rank."""

        def found():
            lines = [line.split() for line in reversed(self.diary.read_text().split("\n")[:-1])]
            steps = {int(rank): (float(when), int(pid)) for when, pid, rank in lines if int(pid) not in self.killed}
            return len(steps) == RANKS and steps

        return self._wait_for(found)

    def restart(self, victim):
        """The seconds from the first step until its standbys were ready, and from the kill to the next step."""
        steps = self.first_steps()
        if self.has_standbys:
            self._wait_for(lambda: self._standbys() == RANKS)
        ready = time.time() - steps[0][0]
        time.sleep(0.5)
        self.killed |= {pid for _, pid in steps.values()}
        kill_time = time.time()
        os.kill(steps[victim][1], signal.SIGKILL)
        return ready, self.first_steps()[0][0] - kill_time

    def end(self):
        if self.process.poll() is None:
            self.process.terminate()
        self.process.wait()

    def _standbys(self):
        try:
            return sum(each.name() == NAME.decode() for each in self.process.children(recursive=True))
        except psutil.NoSuchProcess:
            return 0

    def _wait_for(self, condition):
        while not (value := condition()):
            assert self.process.poll() is None, f"{self.process.args} has ended"
            time.sleep(0.2)
        return value


def measure(source, words):
    with tempfile.TemporaryDirectory() as folder:
        training = Training(Path(folder), source, words)
        try:
            return zip(*(training.restart(kill % RANKS) for kill in range(KILLS)), strict=True)
        finally:
            training.end()


def main():
    rows, reference = [], None
    for name, way in WAYS.items():
        ready, seconds = measure(*way)
        median = statistics.median(seconds)
        against = (f"{median / reference:.2f}", TARGET, f"{statistics.median(ready):.1f}") if reference else ("",) * 3
        rows.append((name, f"{median:.2f} ({min(seconds):.2f} to {max(seconds):.2f})", *against))
        reference = reference or median
    columns = "way", "seconds from a kill to a step", "of torchrun's", "target", "seconds until standbys are ready"
    print_table(f"Restart: {KILLS} kills each, of both ranks in turn", columns, rows)


if __name__ == "__main__":
    main()
