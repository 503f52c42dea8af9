"""A run under SLURM. The batch script `exec`s the supervisor, which runs submitit's own command under srun."""

import logging
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

from submitit.core.utils import DelayedSubmission, JobPaths

from launcher.backends.attempts import OpenAttempt
from launcher.backends.decision import fruitless_attempts
from launcher.backends.sbatch import Executor, option_words, rank_python
from launcher.backends.scheduler import Allocation
from launcher.backends.supervisor import Supervisor, with_threads
from launcher.config.schema import Config
from launcher.errors import EXIT_FAILED, EXIT_RESUMABLE
from launcher.runs.directory import Run
from launcher.runs.history import Failure, read_history

SRUN_EXIT_SECONDS = 15

log = logging.getLogger(__name__)


def executor_for(config: Config, folder: Path, name: str) -> Executor:
    supervisor = f"exec {shlex.quote(sys.executable)} -P -m launcher.backends"
    return Executor(folder, name, config.slurm, config.resources, config.cpus_per_rank, supervisor)


class SrunRanks:
    def __init__(self, run: Run, config: Config, submitit_folder: str) -> None:
        options = {
            "ntasks": config.resources.ranks,
            # Some versions of srun do not inherit this from the job.
            "cpus-per-task": os.environ.get("SLURM_CPUS_PER_TASK"),
            "kill-on-bad-exit": True,
            "export": "ALL",
            "output": run.rank_log("%t"),
            "open-mode": "append",
            **config.slurm.srun,
        }
        rank = shlex.join(["-u", "-m", "launcher.backends.keeper", "submitit.core._submit", submitit_folder])
        # Through a shell, since slurm.python is a command line and may use the variables that set-up has defined.
        self.command = f"exec {shlex.join(['srun', *option_words(options)])} {rank_python(config.slurm)} {rank}"
        if config.slurm.gpu_request == "gpus-per-task":
            # Without these, the ranks share their node's GPUs. NCCL fails where cgroups hide a peer's.
            self.command = f"unset SLURM_GPUS_PER_TASK SLURM_TRES_PER_TASK SLURM_TRES_BIND; {self.command}"
        self.threads = config.cpus_per_rank - config.train.workers

    def start(self, environment: dict[str, str]) -> list[subprocess.Popen[bytes]]:
        log.info("%s", self.command)
        environment = with_threads({"SUBMITIT_LOG_LEVEL": "CRITICAL", **environment}, self.threads)
        return [subprocess.Popen(["bash", "-c", self.command], env=environment, stdin=subprocess.DEVNULL)]

    def kill(self, process: subprocess.Popen[bytes]) -> None:
        process.send_signal(signal.SIGTERM)  # srun answers it by killing its tasks
        try:
            process.wait(SRUN_EXIT_SECONDS)
        except subprocess.TimeoutExpired:  # it would wait long for a dead node
            process.kill()
            process.wait()


def _run_of(pickle: Path) -> Run:
    """A job can start before `submit` has named its pickle and recorded its id, so this waits for both."""
    run = None
    for _ in range(600):
        if run is None and pickle.name in os.listdir(pickle.parent):  # listing refreshes NFS's cache
            run = Run(vars(DelayedSubmission.load(pickle).function)["run_dir"])
        if run and not read_history(run).submissions[-1].is_being_queued:
            break
        time.sleep(0.2)
    if run is None:
        sys.exit(f"{pickle} is not visible on this node. Put the run directory on a file system that the nodes share.")
    return run


def supervise(submitit_folder: str) -> int:
    allocation = Allocation()
    run = _run_of(JobPaths(submitit_folder, allocation.job_id).submitted_pickle)
    history, config = read_history(run), run.config()
    submission = history.submissions[-1].number
    attempts = tuple(history.attempts_of(submission))
    if history.submissions[-1].job_id != allocation.job_id or (attempts and attempts[-1].action == "finish"):
        log.info("%s has completed, or has been resumed elsewhere. There is nothing to do.", run.path)
        return 0
    if history.submissions[-1].cancelled or fruitless_attempts(attempts) >= config.recovery.max_failures:
        # Cancelled during a requeue, or lost again and again with no supervisor left to give up.
        lost = Failure("peer", "Too many attempts were lost before they had saved anything.")
        OpenAttempt(run, submission, 0, allocation, True).close(failure=lost)
        return EXIT_FAILED
    decision = Supervisor(run, submission, SrunRanks(run, config, submitit_folder), allocation)()
    return {"finish": 0, "fail": EXIT_FAILED}.get(decision.action, EXIT_RESUMABLE)
