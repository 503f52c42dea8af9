"""Maps a function over shards as a SLURM array."""

import math
import shlex
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import submitit

from launcher.config.files import load_cluster
from launcher.config.interpreter import can_be_imported_from, copy_launcher
from launcher.config.schema import Config, Resources, Slurm
from launcher.config.validation import validate
from launcher.errors import UserError
from launcher.slurm import commands
from launcher.slurm.executor import Executor, max_array_tasks, require_slurm
from launcher.slurm.submitit_internals import read_result

MAX_ROUNDS = 5
QUEUE_POLL_SECONDS = 5


def map_on_slurm(
    function: Callable[[Any], Any],
    shards: Sequence[Any],
    workers: int | None,
    cluster: str | Path,
    gpus: int,
    folder: Path,
) -> Iterator[tuple[int, Any]]:
    """Each shard's index and result, as they come."""
    require_slurm("Name no cluster")
    site = validate(Slurm, load_cluster(cluster), ("slurm",))
    own = {"max_parallel": workers or site.max_parallel, "cpus_per_task": site.cpus_per_task or 1}
    config = Config(slurm=site.model_copy(update=own), resources=Resources(gpus=gpus))
    size = max(1, math.ceil(len(shards) / max_array_tasks()))
    groups = [list(enumerate(shards[start : start + size], start)) for start in range(0, len(shards), size)]
    folder.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="array-", dir=folder))  # job ids repeat, and old results must not be read
    copy = folder / "lib" if can_be_imported_from(folder) else None
    python = f"{site.python or shlex.quote(sys.executable)} -P"  # -P keeps the working directory from hiding modules
    executor = Executor(config, folder, "shards", python, copy)
    try:
        if copy:
            copy_launcher(copy, with_jobs=True)  # the shipped jobs' functions are pickled by name
        yield from _until_done(executor, function, groups)
    finally:
        shutil.rmtree(folder / "lib", ignore_errors=True)


def _until_done(
    executor: Executor, function: Callable[[Any], Any], groups: list[list[tuple[int, Any]]]
) -> Iterator[tuple[int, Any]]:
    for _ in range(MAX_ROUNDS):
        if not groups:
            return
        jobs = executor.submit_all([partial(run_group, function, group) for group in groups])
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
                commands.cancel_quietly(jobs[0].job_id.partition("_")[0])
    if groups:
        raise UserError(
            f"{len(groups)} array tasks ended {MAX_ROUNDS} times without a result. See the logs in {executor.folder}."
        )


def run_group(function: Callable[[Any], Any], group: list[tuple[int, Any]]) -> list[tuple[int, Any]] | UserError:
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
            entries = commands.list_queue(job.job_id for job in jobs)
        except commands.SlurmError:
            continue  # the controller may be restarting
        for job in [job for job in jobs if job.job_id not in entries or entries[job.job_id].state in commands.ENDED]:
            if job.job_id in entries and entries[job.job_id].state == "CANCELLED":
                raise UserError(f"Job {job.job_id} was cancelled, so the work is not complete. Run the command again.")
            if job in gone:  # on the second look, so that a late result file has had time to show
                jobs.remove(job)
                yield job, None
            gone.add(job)


def _results(job: submitit.Job[Any]) -> Any:
    outcome, value = read_result(job)
    if outcome == "error":
        raise RuntimeError(f"Job {job.job_id} failed; its log is {job.paths.stdout}\n{value}")
    if isinstance(value, UserError):
        raise value
    return value
