"""How long a Session takes to go on at a late batch of a DataLoader, beside reading the batches before it.

The loader shuffles a TensorDataset, with batch 4 and no workers. The batch that it goes on with is checked.
"""

import logging
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from contextlib import suppress

import torch
import torch.utils.tensorboard  # imported once, before the forks
from torch.utils.data import DataLoader, TensorDataset

import launcher
from benchmarks.measure import print_table

BATCH = 4
TARGET = 0.1


def make_loader(batches):
    torch.manual_seed(0)
    return DataLoader(TensorDataset(torch.arange((batches + 1) * BATCH)), BATCH, shuffle=True)


def read(batches, run):
    """The seconds up to the next batch, and that batch."""
    loader, start = make_loader(batches), time.process_time()
    for batch in loader:  # noqa: B007
        pass
    return time.process_time() - start, batch[0].tolist()


def train(batches, run):
    """One step takes the finished batches, so that getting there costs no million steps."""
    logging.disable(logging.INFO)
    os.environ["LAUNCHER_RUN"] = run
    loader, start = make_loader(batches), time.process_time()
    session, items = launcher.Session(), iter(loader)
    with suppress(SystemExit):
        for step in session.steps(2):
            if step == 1:
                batch = next(items)
                return time.process_time() - start, batch[0].tolist()
            for _ in range(batches):
                next(items)
            signal.raise_signal(signal.SIGTERM)
    return None


def in_a_process(function, *arguments):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        result = pool.apply(function, arguments)
        pool.close()
        pool.join()
    return result


def main(batches):
    with tempfile.TemporaryDirectory() as folder:
        (reading, expected), _, (resuming, batch) = (
            in_a_process(function, batches, f"{folder}/run") for function in (read, train, train)
        )
    assert batch == expected
    print_table(
        f"Going on at batch {batches:,}, from making the Session to its first batch. Target: {TARGET} of reading",
        ("reading, CPU s", "resuming, CPU s", "of reading"),
        [(f"{reading:.1f}", f"{resuming:.2f}", f"{resuming / reading:.3f}")],
    )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1_000_000)
