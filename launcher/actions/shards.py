"""Maps a function over shards, as local processes or a SLURM array."""

import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any, TypeVar

from rich.console import Console
from rich.progress import track

from launcher.errors import UserError
from launcher.slurm.arrays import map_on_slurm
from launcher.supervisor import processes

Shard = TypeVar("Shard")
Result = TypeVar("Result")

LINE_SECONDS = 30


def map_shards(
    function: Callable[[Shard], Result],
    shards: Iterable[Shard],
    *,
    workers: int | None = None,
    cluster: str | Path | None = None,
    gpus: int = 0,
    folder: str | Path | None = None,
    description: str = "Working",
) -> list[Result]:
    """The results of the picklable `function` on each shard, in order.

    Without `cluster`, it runs in `workers` local processes, by default one per core. With a cluster profile's name or
    file, it runs as a SLURM array of at most `workers` tasks at once, with `gpus` each. Their logs go to `folder`,
    which the nodes must see. A task that is preempted or lost is run again, so `function` must be repeatable.
    """
    items = list(shards)
    if cluster is None:
        done = _locally(function, items, workers or len(os.sched_getaffinity(0)))
    else:
        done = map_on_slurm(function, items, workers, cluster, gpus, Path(folder or "runs/.shards").absolute())
    results = dict(_with_progress(done, description, len(items)))
    return [results[index] for index in range(len(items))]


def _with_progress(done: Iterator[Result], description: str, total: int) -> Iterator[Result]:
    """A bar on a terminal, and otherwise a line now and then."""
    if (console := Console(stderr=True)).is_terminal:
        yield from track(done, description, total=total, console=console)
        return
    last_line = time.monotonic()
    for count, item in enumerate(done, 1):
        if count == total or time.monotonic() - last_line > LINE_SECONDS:
            last_line = time.monotonic()
            print(f"{description}: {count} of {total}", file=sys.stderr, flush=True)
        yield item


def _locally(function: Callable[[Any], Any], shards: Sequence[Any], workers: int) -> Iterator[tuple[int, Any]]:
    workers = min(workers, len(shards))
    if workers <= 1:
        yield from enumerate(map(function, shards))
        return
    threads = max(1, len(os.sched_getaffinity(0)) // workers)
    # Spawned, since a fork of a process that has used torch's threads or CUDA can hang.
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start_worker, (threads,))
    others = set(multiprocessing.active_children())
    try:
        futures = {pool.submit(function, shard): index for index, shard in enumerate(shards)}
        for future in as_completed(futures):
            yield futures[future], future.result()
    except BaseException as error:
        for worker in set(multiprocessing.active_children()) - others:
            worker.kill()
        if isinstance(error, BrokenProcessPool):
            raise UserError("A worker process died, perhaps for lack of memory. Try fewer workers.") from error
        raise
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(threads: int) -> None:
    processes.signal_when_parent_dies(signal.SIGKILL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.environ.setdefault("OMP_NUM_THREADS", str(threads))
    if torch := sys.modules.get("torch"):  # the main module has imported it already
        torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
