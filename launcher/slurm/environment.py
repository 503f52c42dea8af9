"""What SLURM and submitit tell a task about its place, through its variables."""

import os
import socket
from typing import NamedTuple

from launcher.slurm.commands import SlurmError, node_address, node_names
from launcher.supervisor.script_start import Place
from launcher.supervisor.shares import given_share

_BINDING = ("SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND", "SLURM_TRES_BIND", "SLURM_TRES_PER_TASK")


class Task(NamedTuple):
    rank: int
    size: int
    local_rank: int
    launch: str  # the same for all tasks of this step, and different from any other step


def find_task() -> Task | None:
    """None unless srun or submitit has started this process."""
    env = os.environ
    step = ".".join(env.get(name, "0") for name in ("SLURM_JOB_ID", "SLURM_RESTART_COUNT", "SLURM_STEP_ID"))
    if "SUBMITIT_FOLDER" in env:
        import submitit

        job = submitit.JobEnvironment()
        # A batch script is one process, whatever number of tasks its job has.
        size = int(env.get("SLURM_STEP_NUM_TASKS", 1)) if job.cluster == "slurm" else job.num_tasks
        return Task(job.global_rank, size, job.local_rank, f"{job.job_id}.{step}")
    if "SLURM_STEP_NUM_TASKS" in env:
        return Task(task_rank(), int(env["SLURM_STEP_NUM_TASKS"]), int(env["SLURM_LOCALID"]), step)
    return None


def task_rank() -> int:
    return int(os.environ["SLURM_PROCID"])


def task_place() -> Place:
    return Place(task_rank(), int(os.environ["SLURM_LOCALID"]), int(os.environ["SLURM_NODEID"]), node_name())


def node_allocation() -> tuple[int, int | None]:
    """The step's CPUs on this node, and its memory in bytes if SLURM names a limit."""

    def number(name: str) -> int:
        return int(os.environ.get(f"SLURM_{name}") or 0)

    cpus = number("CPUS_ON_NODE")
    megabytes = number("MEM_PER_NODE") or number("MEM_PER_CPU") * cpus or number("MEM_PER_GPU") * number("GPUS_ON_NODE")
    return cpus, megabytes * 2**20 or None


def take_share() -> None:
    """The steps of a pack overlap, and each is given all that the job has. A task narrows that to its run's share."""
    if (share := given_share()) is None:
        return
    cpus = os.sched_getaffinity(0)
    if len(cpus) <= int(os.environ["SLURM_CPUS_ON_NODE"]):  # otherwise the site binds no job, and others use them too
        os.sched_setaffinity(0, share.cpus_among(cpus))
    for name in ("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE"):
        if name in os.environ:
            os.environ[name] = str(max(1, int(os.environ[name]) // share.slots))
    os.environ.update(share.gpu_variables())


def first_node_address() -> str:
    """Where a job's tasks reach its task 0."""
    nodes = node_names(os.environ["SLURM_JOB_NODELIST"])
    try:
        return node_address(nodes[0]) if len(nodes) > 1 else "127.0.0.1"
    except (SlurmError, KeyError):  # the controller may be restarting
        return nodes[0]


def node_name() -> str:
    """SLURM's name for this node, or else the host's."""
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def is_in_a_job() -> bool:
    return "SLURM_JOB_ID" in os.environ


def job_has_gpus() -> bool:
    return "SLURM_GPUS_ON_NODE" in os.environ


def binds_gpus_to_tasks() -> bool:
    """With --gpus-per-task, SLURM shows each task only its own GPU."""
    return any("gpu" in f"{name}={os.environ[name]}".lower() for name in _BINDING if name in os.environ)


def own_address() -> str:
    """Where the step's other tasks reach this one."""
    if os.environ.get("SLURM_STEP_NUM_NODES", "1") == "1":
        return "127.0.0.1"
    try:
        return node_address(node_name())  # a node's name need not be a host name; this is how SLURM reaches it
    except (SlurmError, KeyError):  # in a container, say
        return socket.gethostname()
