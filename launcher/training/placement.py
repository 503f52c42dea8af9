"""Which rank this process is, according to whatever started it."""

import os
from typing import Literal, NamedTuple

_BINDING = ("SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND", "SLURM_TRES_BIND", "SLURM_TRES_PER_TASK")


class Placement(NamedTuple):
    starter: Literal["local", "torchrun", "submitit", "srun", "alone"]
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    launch: str = ""  # the same on all ranks of this start, and different from any other start

    def gpu_index(self, visible: int) -> int:
        """Into CUDA_VISIBLE_DEVICES. With --gpus-per-task, SLURM shows each rank only its own GPU."""
        bound = any("gpu" in f"{name}={os.environ[name]}".lower() for name in _BINDING if name in os.environ)
        return 0 if bound and visible == 1 and self.starter in ("submitit", "srun") else self.local_rank


def find_placement() -> Placement:
    """The innermost starter wins: a local run or torchrun may itself be inside a SLURM job."""
    env = os.environ
    if "LAUNCHER_RANK" in env:
        rank = int(env["LAUNCHER_RANK"])
        return Placement("local", rank, int(env["LAUNCHER_RANKS"]), rank, env["LAUNCHER_ATTEMPT"])
    if "TORCHELASTIC_RUN_ID" in env:
        rank, size, local_rank = (int(env[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
        return Placement("torchrun", rank, size, local_rank, env.get("TORCHELASTIC_RESTART_COUNT", "0"))
    step = ".".join(env.get(name, "0") for name in ("SLURM_JOB_ID", "SLURM_RESTART_COUNT", "SLURM_STEP_ID"))
    if "SUBMITIT_FOLDER" in env:
        import submitit

        job = submitit.JobEnvironment()
        # A batch script is one process, whatever number of tasks its job has.
        size = int(env.get("SLURM_STEP_NUM_TASKS", 1)) if job.cluster == "slurm" else job.num_tasks
        return Placement("submitit", job.global_rank, size, job.local_rank, f"{job.job_id}.{step}")
    if "SLURM_STEP_NUM_TASKS" in env:
        return Placement(
            "srun", int(env["SLURM_PROCID"]), int(env["SLURM_STEP_NUM_TASKS"]), int(env["SLURM_LOCALID"]), step
        )
    return Placement("alone")
