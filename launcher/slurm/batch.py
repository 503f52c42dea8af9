"""A run as a batch job. Its script `exec`s the supervisor, which starts the ranks with srun."""

import logging
import os
import re
import shlex
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from launcher.config.schema import Config
from launcher.config.section import changed
from launcher.errors import UserError
from launcher.runs import workspace
from launcher.runs.directory import THREADS, Run
from launcher.runs.history import History, read_history
from launcher.runs.protocol import EXIT_FAILED, EXIT_RESUMABLE, Failure
from launcher.slurm.allocation import SlurmAllocation, own_job_id
from launcher.slurm.executor import Executor
from launcher.slurm.packs import PackAllocation
from launcher.slurm.setup_lines import after_setup
from launcher.slurm.srun import SrunRanks
from launcher.slurm.submitit_internals import read_task, task_file
from launcher.slurm.waiting import wait_in_the_queue
from launcher.supervisor.attempts import OpenAttempt
from launcher.supervisor.decision import Decision, fruitless_attempts
from launcher.supervisor.packing import Pack
from launcher.supervisor.program import program_of
from launcher.supervisor.shares import Share
from launcher.supervisor.states import last_attempt
from launcher.supervisor.supervisor import Supervisor

QUEUEING_LOOKS = 600

log = logging.getLogger(__name__)


def executor_for(config: Config, folder: Path, name: str, launcher_copy: Path | None = None, runs: int = 1) -> Executor:
    return Executor(
        config, folder, name, f"exec {shlex.quote(sys.executable)} -P -m launcher.slurm", launcher_copy, runs
    )


def warnings_about_request(config: Config) -> Iterator[str]:
    """What SLURM will take, though it may not do what the user expects."""
    warning = config.slurm.sbatch.get("signal")
    if warning and not re.fullmatch(r"([RB]+:)?((SIG)?USR2|12)(@\d+)?", str(warning), re.IGNORECASE):
        yield f"slurm.sbatch.signal={warning} is not USR2, which warns of the time limit. Use slurm.warning_seconds."
    if config.command and config.resources.is_a_range:
        yield (
            "The number of ranks may change at each requeue. The command must split its global batch by WORLD_SIZE "
            "or {ranks}, and load checkpoints of another size."
        )


@dataclass(frozen=True)
class PackedRuns:
    """What is submitted for a job of several runs."""

    run_dirs: list[Path]

    def __call__(self) -> int:
        runs, pack = [_once_queued(Run(path)) for path in self.run_dirs], Pack()
        allocation = PackAllocation(pack, len(runs))

        def work(slot: int, run: Run) -> int:
            try:
                share = Share.all_of(run.config().resources, len(runs))[slot] if run.exists() else None
                return _supervise_run(run, allocation, pack.supervise, share) if share else 0
            finally:
                allocation.leave()

        return max(pack([partial(work, slot, run) for slot, run in enumerate(runs)]))


def supervise(submitit_folder: str) -> int:
    task = _task_in(task_file(submitit_folder, own_job_id()))
    if isinstance(task, PackedRuns):
        return task()
    return _supervise_run(_once_queued(Run(task.run_dir)), SlurmAllocation(), Supervisor.__call__)


def _task_in(pickle: Path) -> Any:
    """A job can start before `submit` has named its pickle."""
    for _ in range(QUEUEING_LOOKS):
        if pickle.name in os.listdir(pickle.parent):  # listing refreshes NFS's cache
            return read_task(pickle)
        time.sleep(0.2)
    sys.exit(f"{pickle} is not visible on this node. Put the run directory on a file system that the nodes share.")


def _once_queued(run: Run) -> Run:
    """Or before it has recorded the job's id."""
    for _ in range(QUEUEING_LOOKS):
        if not any(each.is_being_queued for each in read_history(run).submissions[-1:]):
            break
        time.sleep(0.2)
    return run


def _is_over(history: History, job_id: str) -> bool:
    submission, attempt = history.submissions[-1], last_attempt(history)
    ends = ("finish", "fail", "prune", *(["cancel"] if submission.cancelled else []))
    return submission.job_id != job_id or (attempt is not None and attempt.action in ends)


def _supervise_run(
    run: Run, allocation: SlurmAllocation, call: Callable[[Supervisor], Decision], share: Share | None = None
) -> int:
    history, config = read_history(run), run.config()
    allocation.wanted_time = config.slurm.min_time and config.slurm.time
    submission = history.submissions[-1].number
    attempts = tuple(history.attempts_of(submission))
    if _is_over(history, allocation.job_id):
        log.info("%s has ended, or has been resumed elsewhere. There is nothing to do.", run.path)
        return 0
    was_lost = bool(attempts) and attempts[-1].action is None  # a supervisor that recorded its end has judged already
    if history.submissions[-1].cancelled or (was_lost and fruitless_attempts(attempts) >= config.recovery.max_failures):
        # Cancelled during a requeue, or lost again and again with no supervisor left to give up.
        lost = Failure("peer", "Too many attempts were lost before they had saved anything.")
        OpenAttempt(run, submission, 0, allocation, True).close(failure=lost)
        return EXIT_FAILED
    if not wait_in_the_queue(run, submission, allocation):
        return EXIT_FAILED
    try:
        config, remarks = after_setup(run.config())  # the end of a wait may have filled it in
        if config.command:
            workspace.prepare(run, config.command.folder)
    except UserError as error:
        OpenAttempt(run, submission, 0, allocation, True).close(failure=Failure("error", str(error)))
        return EXIT_FAILED
    for remark in remarks:
        log.warning("Note: %s.", remark)
    granted = config.on_nodes(allocation.node_count)
    if share:  # the keepers share the job out, since SLURM cannot give several steps one GPU
        granted = changed(granted, {"slurm.srun": {"overlap": True, **granted.slurm.srun}})
    ranks = SrunRanks(run, granted, config.resources.is_a_range)
    program, variables = program_of(granted, run, config.resources.is_a_range), share.as_variables() if share else {}
    threads = run.keep_threads(f"slurm.cpus_per_task: {config.slurm.cpus_per_task}", config.threads_per_rank)
    variables[THREADS] = str(threads)
    decision = call(Supervisor(run, submission, program, ranks, allocation, remarks, variables))
    if decision.action in ("finish", "prune"):
        shutil.rmtree(run.compile_cache, ignore_errors=True)
    return {"finish": 0, "prune": 0, "fail": EXIT_FAILED}.get(decision.action, EXIT_RESUMABLE)
