"""Trains a run on several ranks as torchrun would, but forked from a process that has torch imported already."""

import multiprocessing
import multiprocessing.connection
import os
import signal
import socket
import sys
from contextlib import contextmanager

from torch.distributed import TCPStore

import launcher
from launcher.core.failures import RanksApart
from tests.support.forks import FORKS


@contextmanager
def started_ranks(run, ranks, errors=None):
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    store = TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    variables = {**os.environ, "WORLD_SIZE": str(ranks), "MASTER_ADDR": host, "MASTER_PORT": str(store.port)}
    variables |= {"TORCHELASTIC_RUN_ID": "test", "TORCHELASTIC_USE_AGENT_STORE": "True"}
    processes = [FORKS.Process(target=_rank, args=(run, rank, variables, errors)) for rank in range(ranks)]
    for process in processes:
        process.start()
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.join()


def train_on_ranks(run, ranks):
    """Returns whether the run has completed, and False if it has stopped. Raises the text of a rank's error."""
    errors = FORKS.SimpleQueue()
    with started_ranks(run, ranks, errors) as processes:
        running = processes
        while running and all(process.exitcode in (None, 0, 75) for process in processes):
            multiprocessing.connection.wait([process.sentinel for process in running])
            running = [process for process in processes if process.is_alive()]
    if not errors.empty():
        raise RuntimeError(errors.get())
    [code] = {process.exitcode for process in processes}
    assert code in (0, 75)
    return code == 0


def complete_on_ranks(run, ranks):
    while not train_on_ranks(run, ranks):
        pass
    return run


def _rank(run, rank, variables, errors):
    os.environ.clear()
    os.environ.update(variables, RANK=str(rank), LOCAL_RANK=str(rank))
    multiprocessing.set_start_method("fork", force=True)
    try:
        launcher.Trainer(run)()
    except Exception as error:
        if isinstance(error, RanksApart) and str(error).endswith("has failed."):
            signal.pause()  # that rank has the cause, and may be slower to report it
        if errors:
            errors.put(f"{type(error).__name__}: {error}"[:4000])
        sys.excepthook(*sys.exc_info())
        os._exit(1)
