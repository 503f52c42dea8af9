"""Which device a rank trains on."""

import os

import torch

from launcher.config.schema import Config
from launcher.core.placement import Placement
from launcher.errors import UserError
from launcher.slurm.environment import job_has_gpus, node_name


def runs_ahead(device: torch.device) -> bool:
    """Whether the host only queues the device's work, and must wait in order to read a result."""
    return device.type == "cuda"


def choose_device(config: Config, placement: Placement, supervised: bool) -> torch.device:
    asked = bool(config.resources.gpus) if supervised else job_has_gpus() or torch.cuda.is_available()
    if config.train.device == "cpu" or (config.train.device == "auto" and not asked):
        return torch.device("cpu")
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    index = placement.gpu_index(count)
    if index < count:
        return torch.device("cuda", index)
    problem = (
        f"Rank {placement.rank} on {node_name()} needs GPU {index}, but torch {torch.__version__} can use {count} "
        f"(CUDA_VISIBLE_DEVICES={os.environ.get('CUDA_VISIBLE_DEVICES', 'unset')})."
    )
    if torch.version.cuda is None and torch.version.hip is None:
        raise UserError(f"{problem} Install a CUDA build of torch, or set train.device=cpu.")
    # With a CUDA build the node may be at fault, so this counts as a crash and another node gets a try.
    raise RuntimeError(f"CUDA error: {problem} Check the driver and the GPUs asked for, or set train.device=cpu.")
