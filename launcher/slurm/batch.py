"""A run as a batch job. Its script `exec`s the supervisor, which starts the ranks with srun."""

import logging
import os
import re
import shlex
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from launcher.config.schema import Config
from launcher.errors import UserError
from launcher.runs import workspace
from launcher.runs.directory import Run
from launcher.runs.history import read_history
from launcher.runs.protocol import EXIT_FAILED, EXIT_RESUMABLE, Failure
from launcher.slurm.allocation import SlurmAllocation
from launcher.slurm.executor import Executor
from launcher.slurm.setup_lines import after_setup
from launcher.slurm.srun import SrunRanks
from launcher.slurm.submitit_internals import read_task, task_file
from launcher.slurm.waiting import wait_in_the_queue
from launcher.supervisor.attempts import OpenAttempt
from launcher.supervisor.decision import fruitless_attempts
from launcher.supervisor.program import program_of
from launcher.supervisor.supervisor import Supervisor

log = logging.getLogger(__name__)


def executor_for(config: Config, folder: Path, name: str, launcher_copy: Path | None = None) -> Executor:
    supervisor = f"exec {shlex.quote(sys.executable)} -P -m launcher.slurm"
    return Executor(
        folder,
        name,
        config.slurm,
        config.resources,
        config.cpus_per_rank,
        supervisor,
        config.ranks_per_task,
        launcher_copy,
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


def _run_of(pickle: Path) -> Run:
    """A job can start before `submit` has named its pickle and recorded its id, so this waits for both."""
    run = None
    for _ in range(600):
        if run is None and pickle.name in os.listdir(pickle.parent):  # listing refreshes NFS's cache
            run = Run(read_task(pickle).run_dir)
        if run and not read_history(run).submissions[-1].is_being_queued:
            break
        time.sleep(0.2)
    if run is None:
        sys.exit(f"{pickle} is not visible on this node. Put the run directory on a file system that the nodes share.")
    return run


def supervise(submitit_folder: str) -> int:
    allocation = SlurmAllocation()
    run = _run_of(task_file(submitit_folder, allocation.job_id))
    history, config = read_history(run), run.config()
    allocation.wanted_time = config.slurm.min_time and config.slurm.time
    submission = history.submissions[-1].number
    attempts = tuple(history.attempts_of(submission))
    if history.submissions[-1].job_id != allocation.job_id or (attempts and attempts[-1].action in ("finish", "fail")):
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
        config, remarks = after_setup(config)
        if config.command:
            workspace.prepare(run, config.command.folder)
    except UserError as error:
        OpenAttempt(run, submission, 0, allocation, True).close(failure=Failure("error", str(error)))
        return EXIT_FAILED
    for remark in remarks:
        log.warning("Note: %s.", remark)
    granted = config.on_nodes(allocation.node_count)
    ranks = SrunRanks(run, granted, config.resources.is_a_range)
    decision = Supervisor(
        run, submission, program_of(granted, run, config.resources.is_a_range), ranks, allocation, remarks
    )()
    if decision.action == "finish":
        shutil.rmtree(run.compile_cache, ignore_errors=True)
    return {"finish": 0, "fail": EXIT_FAILED}.get(decision.action, EXIT_RESUMABLE)
