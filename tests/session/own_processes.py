"""Jobs that start processes or handle signals themselves."""

import multiprocessing
import os
import signal
import subprocess
import time
from pathlib import Path

from torch.utils.data import Dataset, get_worker_info

from launcher import Callback
from tests.support.extras import Line
from tests.support.toy import reach


def ends_a_subprocess():
    for number in (signal.SIGTERM, signal.SIGINT):
        child = subprocess.Popen(["sleep", "600"])
        child.send_signal(number)
        assert child.wait(60) == -number


def ends_its_children():
    ends_a_subprocess()
    for method in ("fork", "spawn"):
        context = multiprocessing.get_context(method)
        with context.Pool(2) as pool:  # leaving the block sends TERM to the busy worker, and waits for it
            pool.apply_async(time.sleep, [600])
            assert pool.map(abs, [-1, -2]) == [1, 2]
        (child := context.Process(target=time.sleep, args=[600])).start()
        child.terminate()
        child.join(60)
        assert child.exitcode == -signal.SIGTERM


class Decoding(Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        if get_worker_info():
            ends_a_subprocess()
        return (float(index),)


class Parent(Line):
    def train_data(self):
        return Decoding()

    def forward(self, batch):
        if "LAUNCHER_ATTEMPT" in os.environ and self.training and self.progress.step == 1:
            ends_its_children()
        return super().forward(batch)


class Served(Line):
    """Needs its pool and its manager in every step."""

    def train_data(self):
        context = multiprocessing.get_context("fork")
        self.pool, self.shared = context.Pool(1), context.Manager().dict(scale=1)
        return super().train_data()

    def forward(self, batch):
        if self.training and reach(f"step-{self.progress.step}"):
            time.sleep(1)  # for the children to die, if they are going to
        assert self.pool.apply_async(abs, [-1]).get(60) == self.shared["scale"]
        return super().forward(batch)


class OwnHandler(Callback):
    """Sets a TERM handler, in the given step or else at the start, which notes the checkpoints that it finds."""

    def __init__(self, in_step=None):
        self.in_step = in_step

    def on_train_start(self):
        if self.in_step is None:
            signal.signal(signal.SIGTERM, self.note)

    def on_step_start(self):
        if self.progress.step == self.in_step:
            signal.signal(signal.SIGTERM, self.note)
        reach(f"step-{self.progress.step}")

    def note(self, number, frame):
        run = Path(os.environ["LAUNCHER_RUN"])
        with (run / "handled").open("a") as file:
            print(sorted(path.name for path in (run / "checkpoints").glob("step-*")), file=file)
