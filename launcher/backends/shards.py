"""Maps a function over shards, as local processes or a SLURM array."""

import math
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import submitit
from rich.console import Console
from rich.progress import track
from submitit.core.utils import pickle_load

from launcher.backends import processes, scheduler
from launcher.backends.sbatch import MAX_ARRAY_TASKS, Executor, rank_python, require_slurm
from launcher.config.files import load_cluster
from launcher.config.schema import Resources, Slurm
from launcher.config.validation import validate
from launcher.errors import UserError

Shard = TypeVar("Shard")
Result = TypeVar("Result")

MAX_ROUNDS = 5
QUEUE_POLL_SECONDS = 5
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
        done = _on_slurm(function, items, workers, cluster, gpus, Path(folder or "runs/.shards").absolute())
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


def _on_slurm(
    function: Callable[[Any], Any],
    shards: Sequence[Any],
    workers: int | None,
    cluster: str | Path,
    gpus: int,
    folder: Path,
) -> Iterator[tuple[int, Any]]:
    require_slurm("Name no cluster")
    site = validate(Slurm, load_cluster(cluster), ("slurm",))
    site = site.model_copy(update={"max_parallel": workers or site.max_parallel})
    size = max(1, math.ceil(len(shards) / MAX_ARRAY_TASKS))
    groups = [list(enumerate(shards[start : start + size], start)) for start in range(0, len(shards), size)]
    folder.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="array-", dir=folder))  # job ids repeat, and old results must not be read
    executor = Executor(folder, "shards", site, Resources(gpus=gpus), site.cpus_per_task or 1, rank_python(site))
    for _ in range(MAX_ROUNDS):
        if not groups:
            return
        jobs = executor.queue([partial(_run_group, function, group) for group in groups])
        waiting = dict(zip(jobs, groups, strict=True))
        groups = []
        try:
            for job, results in _finishing(list(waiting)):
                group = waiting.pop(job)
                if results is None:
                    groups.append(group)
                else:
                    yield from results
        finally:
            if waiting:
                with suppress(scheduler.SlurmError):
                    scheduler.call("scancel", jobs[0].job_id.partition("_")[0])
    if groups:
        raise UserError(
            f"{len(groups)} array tasks ended {MAX_ROUNDS} times without a result. See the logs in {folder}."
        )


def _run_group(function: Callable[[Any], Any], group: list[tuple[int, Any]]) -> list[tuple[int, Any]] | UserError:
    try:
        return [(index, function(shard)) for index, shard in group]
    except UserError as error:
        return error  # submitit would turn it into a traceback


def _finishing(jobs: list[submitit.Job[Any]]) -> Iterator[tuple[submitit.Job[Any], Any]]:
    """Each job as it ends, with its results, or None if it has none. submitit's own waiting needs accounting."""
    gone: set[submitit.Job[Any]] = set()
    while jobs:
        for _ in range(QUEUE_POLL_SECONDS * 2):
            time.sleep(0.5)
            names = {path.name for path in jobs[0].paths.folder.iterdir()}
            for job in [job for job in jobs if job.paths.result_pickle.name in names]:
                jobs.remove(job)
                yield job, _results(job)
            if not jobs:
                return
        try:
            entries = scheduler.queue(job.job_id for job in jobs)
        except scheduler.SlurmError:
            continue  # the controller may be restarting
        for job in [job for job in jobs if job.job_id not in entries or entries[job.job_id].state in scheduler.ENDED]:
            if job.job_id in entries and entries[job.job_id].state == "CANCELLED":
                raise UserError(f"Job {job.job_id} was cancelled, so the work is not complete. Run the command again.")
            if job in gone:  # on the second look, so that a late result file has had time to show
                jobs.remove(job)
                yield job, None
            gone.add(job)


def _results(job: submitit.Job[Any]) -> Any:
    outcome, value = pickle_load(job.paths.result_pickle)
    if outcome == "error":
        raise RuntimeError(f"Job {job.job_id} failed; its log is {job.paths.stdout}\n{value}")
    if isinstance(value, UserError):
        raise value
    return value
