"""Ranks as the tasks of a job step."""

import logging
import os
import shlex
import signal
import subprocess

from launcher.config.schema import Config
from launcher.runs.directory import Run
from launcher.slurm.environment import first_node_address, node_allocation
from launcher.supervisor.program import RESCUE_SECONDS, Program, python_module
from launcher.supervisor.ranks import GATE, Gate, Process
from launcher.supervisor.sampling import Allocated

SRUN_EXIT_SECONDS = 15

_FOR_A_JOB = {"kill-on-bad-exit": 0, "wait": RESCUE_SECONDS}  # the supervisor ends the survivors sooner
# A command's ranks may end hours apart. Its keeper exits with 0 once it has recorded a failure, so a bad exit is that
# of a keeper which was killed, and which no watchdog would miss.
_FOR_A_COMMAND = {"kill-on-bad-exit": 1, "wait": 0}
# Standbys are a step beside the live one. An older SLURM cannot overlap memory and GPUs, and would keep it waiting.
_FOR_STANDBYS = {"overlap": True, "immediate": 10}
_GPU_BINDING = ("SLURM_GPUS_PER_TASK", "SLURM_TRES_PER_TASK", "SLURM_TRES_BIND")

log = logging.getLogger(__name__)


class SrunRanks:
    def __init__(self, run: Run, config: Config, was_a_range: bool = False) -> None:
        """The job for a range of nodes has asked for one task a node, which is split up here."""
        split = {
            "ntasks-per-node": config.resources.ranks_per_node // config.ranks_per_task,
            "cpus-per-task": config.cpus_per_rank * config.ranks_per_task,
        }
        self.size = config.resources.ranks
        self.options = {
            "ntasks": config.tasks,
            # Some versions of srun do not inherit this from the job.
            "cpus-per-task": os.environ.get("SLURM_CPUS_PER_TASK"),
            **(split if was_a_range else {}),
            **(_FOR_A_COMMAND if config.command else _FOR_A_JOB),
            # A site may have one rank that is out of memory end them all. Versions with the option set this variable.
            "oom-kill-step": 0 if "SLURM_OOM_KILL_STEP" in os.environ else None,
            "export": "ALL",
            "output": run.rank_log("%t"),
            "open-mode": "append",
            **config.slurm.srun,
        }
        # Without these, the ranks share their node's GPUs. NCCL fails where cgroups hide a peer's.
        self.unset = _GPU_BINDING if config.slurm.gpu_request == "gpus-per-task" else ()
        # A container that srun itself starts has only the Python that slurm.python names.
        self.is_in_container = any(option.startswith("container") for option in config.slurm.srun)
        self.python = config.slurm.python
        self.allocated = Allocated(*node_allocation(), marks=("SLURM_CONF", "SLURM_JOB_ID", "SLURMD_NODENAME"))
        # A second container could take much of the node's memory. The gate is srun's input, which all tasks get.
        self.takes_standbys = not self.is_in_container and "input" not in config.slurm.srun

    def address(self) -> str:
        return first_node_address()

    def start(self, program: Program, environment: dict[str, str], gate: Gate | None = None) -> list[Process]:
        keeper = python_module(
            "launcher.slurm.task", program.as_argument(), python=self.python if self.is_in_container else None
        )
        options = self.options | (_FOR_STANDBYS if gate else {})
        given = {key: value for key, value in options.items() if value is not None and value is not False}
        words = [f"--{key}" if value is True else f"--{key}={value}" for key, value in given.items()]
        command = ["srun", *words, *keeper.command]
        log.info("%s", shlex.join(command))
        whole = os.environ | environment | ({GATE: "0"} if gate else {})
        kept = {name: value for name, value in whole.items() if name not in self.unset}
        return [subprocess.Popen(command, env=kept, stdin=gate.new_reader() if gate else subprocess.DEVNULL)]

    def kill(self, process: Process) -> None:
        process.send_signal(signal.SIGTERM)  # srun answers it by killing its tasks
        try:
            process.wait(SRUN_EXIT_SECONDS)
        except subprocess.TimeoutExpired:  # it would wait long for a dead node
            process.kill()
            process.wait()
