"""What it costs to sample a run's usage: the keeper's share of a core, and the files after a month on 128 nodes."""

import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

import launcher
from launcher.runs.directory import Run
from launcher.runs.usage import MAX_SAMPLES, Gpu, Sample, UsageWriter, read_usage, usage_folder
from launcher.supervisor.sampling import MAX_SECONDS
from tests.support.waiting import wait_until

SECONDS = 180
NODES, DAYS = 128, 30

# A rank with 2 GB, which it shares with eight workers.
SCRIPT = f"""
import os, time
held = b"x" * 2 * 10**9
open("keeper", "w").write(str(os.getppid()))
for _ in range(8):
    os.fork() or os._exit(time.sleep(600))
time.sleep({SECONDS + 10})
"""


def keepers_share(folder):
    """Of one core, for all that the keeper does. Samples are most frequent in these first minutes."""
    words = ["run", "--local", "--run-dir", "run", "--", sys.executable, "-c", SCRIPT]
    command = subprocess.Popen([sys.executable, "-m", "launcher", *words], cwd=folder, stdout=subprocess.DEVNULL)
    wait_until(lambda: (folder / "keeper").exists() and read_usage(Run(folder / "run")), "the first sample")
    keeper = psutil.Process(int((folder / "keeper").read_text()))
    before = sum(keeper.cpu_times()[:2])
    time.sleep(SECONDS)
    share = (sum(keeper.cpu_times()[:2]) - before) / SECONDS
    command.wait()
    return share


def fill_for_a_month(run):
    """Writes one node's month, goes on until its file is at its largest, and gives each node a copy."""
    writer, path = UsageWriter(run, 0), usage_folder(run) / "node-0000.jsonl"
    gpus = [Gpu(index, 0.87, 71_234_567_890, 85_899_345_920, 612.3, 1) for index in range(8)]
    count = 0
    while count < DAYS * 86_400 / MAX_SECONDS or len(read_usage(run)[0]) < MAX_SAMPLES:
        count += 1
        writer.add(
            Sample(1.8e9 + count * MAX_SECONDS, MAX_SECONDS, 1, "node-123", 31.234, 345 * 10**9, gpus, 96, 2**40)
        )
    for node in range(1, NODES):
        shutil.copy(path, path.with_stem(f"node-{node:04}"))
    return path.stat().st_size


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        print(f"The keeper that samples: {keepers_share(folder):.2%} of one core", flush=True)
        size = fill_for_a_month(Run(folder / "run"))
        print(f"After {DAYS} days with 8 GPUs: {size / 1e3:.0f} kB a node, {NODES * size / 1e6:.0f} MB for {NODES}")
        start = time.process_time()
        assert len(launcher.status(folder / "run")["usage"]) == NODES
        print(f"`status` of that run: {time.process_time() - start:.2f} s of CPU time")


if __name__ == "__main__":
    main()
