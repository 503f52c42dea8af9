"""A Job's device and its process group."""

import gc
import os
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import psutil
import torch
import torch.distributed as dist

from launcher.config.durations import to_seconds
from launcher.config.schema import Config
from launcher.core.attempt import RankAttempt
from launcher.core.placement import Placement
from launcher.core.world import Value, World
from launcher.errors import UserError
from launcher.slurm.environment import job_has_gpus, node_name
from launcher.supervisor.nccl import prepare_flight_recorder

_cpu_group: Any = None  # for the job's own objects. NCCL would connect rank 0 to every GPU, and make the host wait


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


def join(attempt: RankAttempt) -> World:
    """Meets the other ranks. It makes the default process group, unless this is a single rank on the CPU."""
    global _cpu_group
    config = attempt.run.config()
    device = choose_device(config, attempt.placement, attempt.is_supervised)
    world = World.meet(attempt.run, attempt.placement)
    world.device, on_gpu = device, device.type == "cuda"
    if not attempt.is_supervised:  # or else hangs are the watchdog's business: it can tell slow work from none
        world.timeout = timedelta(seconds=max(60, to_seconds(config.recovery.hang_timeout)))
    if config.train.deterministic:  # NCCL chooses its algorithms by this, as the group is made
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    if world.size > 1 and (interface := _interface_of(world.own_address())):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)  # gloo would go by the host's name, often loopback
    if on_gpu:
        torch.cuda.set_device(device)
        prepare_flight_recorder(attempt.run)
        if attempt.is_supervised and "NCCL_ASYNC_ERROR_HANDLING" not in os.environ:
            os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0")  # or torch would abort a survivor as it saves
    if world.size > 1 or on_gpu:
        dist.init_process_group(
            "nccl" if on_gpu else "gloo",
            store=dist.PrefixStore("torch", world.store.clone()) if world.store else dist.HashStore(),
            rank=world.rank,
            world_size=world.size,
            timeout=world.timeout,
            device_id=device if on_gpu else None,
        )
    if on_gpu and world.size > 1:
        _cpu_group = dist.new_group(timeout=world.timeout, backend="gloo")
    return world


def leave(world: World) -> None:
    """Ends the process group. The caller must have dropped whatever holds it, such as DDP.

    Otherwise gloo's threads live on, and can abort the process while Python shuts down.
    """
    global _cpu_group
    if world.size > 1 or world.device.type == "cuda":
        _cpu_group = None
        gc.collect()
        dist.destroy_process_group()
    world.leave()


def copy_from_first(world: World, tensors: Iterable[torch.Tensor]) -> None:
    for tensor in tensors if world.size > 1 else ():
        dense = tensor.contiguous()
        dist.broadcast(dense, 0)
        tensor.copy_(dense)


def gather_objects_on_first(world: World, value: Value) -> list[Value]:
    """As `World.gather_on_first`, for objects of any class."""
    if world.size == 1:
        return [value]
    values: list[Any] = [None] * world.size if world.is_first else []
    dist.gather_object(value, values or None, group=_cpu_group)
    return values


def object_from(lender: int, value: Any) -> Any:
    """That rank's value, of any class, on every rank."""
    dist.broadcast_object_list(box := [value], lender, _cpu_group)
    return box[0]


def _interface_of(address: str) -> str | None:
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, addresses in interfaces if any(each.address == address for each in addresses)), None)
