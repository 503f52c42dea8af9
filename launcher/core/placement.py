"""Which rank this process is, according to whatever started it."""

import os
from typing import Literal, NamedTuple

from launcher.runs import protocol
from launcher.slurm.environment import binds_gpus_to_tasks, find_task


class Placement(NamedTuple):
    starter: Literal["local", "torchrun", "slurm", "alone"]
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    launch: str = ""  # the same on all ranks of this start, and different from any other start

    def gpu_index(self, visible: int) -> int:
        """This rank's index into CUDA_VISIBLE_DEVICES."""
        sees_only_its_own = self.starter == "slurm" and visible == 1 and binds_gpus_to_tasks()
        return 0 if sees_only_its_own else self.local_rank


def find_placement() -> Placement:
    """This process's place, by its innermost starter: a local run or torchrun may itself be inside a SLURM job."""
    env = os.environ
    if protocol.RANK in env:
        rank = int(env[protocol.RANK])
        return Placement("local", rank, int(env[protocol.RANKS]), rank, env[protocol.ATTEMPT])
    if "TORCHELASTIC_RUN_ID" in env:
        rank, size, local_rank = (int(env[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
        return Placement("torchrun", rank, size, local_rank, env.get("TORCHELASTIC_RESTART_COUNT", "0"))
    if task := find_task():
        return Placement("slurm", *task)
    return Placement("alone")
