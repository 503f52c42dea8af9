"""This rank's device, and the ranks as a group."""

import ipaddress
import json
import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from launcher.backends.processes import node_name
from launcher.backends.scheduler import SlurmError, node_address
from launcher.config.durations import to_seconds
from launcher.config.schema import Config
from launcher.errors import UserError
from launcher.runs.directory import Run
from launcher.runs.files import write_json
from launcher.training.placement import Placement

Value = TypeVar("Value")

FOR_EVER = timedelta(days=7)
JOIN_SECONDS = 1800


class World:
    def __init__(self, run: Run, config: Config, placement: Placement, supervised: bool) -> None:
        self.rank, self.size = placement.rank, placement.size
        self.is_first = self.rank == 0
        self.device = choose_device(config, placement, supervised)
        self._store: dist.Store | None = None
        self._turns = 0
        on_gpu = self.device.type == "cuda"
        if on_gpu:
            torch.cuda.set_device(self.device)
        if self.size > 1 or on_gpu:
            self._store = _meet(run, placement)
            # Under a supervisor, hangs are the watchdog's business: it can tell slow work from none.
            timeout = FOR_EVER if supervised else timedelta(seconds=max(60, to_seconds(config.recovery.hang_timeout)))
            dist.init_process_group(
                "nccl" if on_gpu else "gloo",
                store=self._store,
                rank=self.rank,
                world_size=self.size,
                timeout=timeout,
                device_id=self.device if on_gpu else None,
            )

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value, on every rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def gather_on_first(self, value: Value) -> list[Value]:
        """Every rank's value on rank 0, and nothing on the others."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size if self.is_first else []
        dist.gather_object(value, values or None)
        return values

    def from_first(self, compute: Callable[[], Value]) -> Value:
        """Rank 0 computes a value for all."""
        with self.first_goes_first():
            box = [compute() if self.is_first else None]
        if self.size > 1:
            dist.broadcast_object_list(box)
        return box[0]  # type: ignore[return-value]

    @contextmanager
    def first_goes_first(self) -> Iterator[None]:
        """The others wait in the store, which has no time limit and leaves the GPUs idle."""
        self._turns += 1
        key = f"turn-{self._turns}"
        if self._store and not self.is_first:
            self._store.wait([key], FOR_EVER)
        yield
        if self._store and self.is_first:
            self._store.set(key, "")

    def any_has_raised(self, flag: str, raise_it: bool) -> bool:
        """A flag that ranks can share while they are out of step with each other."""
        if self._store is None:
            return raise_it
        if raise_it:
            self._store.set(flag, "")
        return self._store.check([flag])

    def copy_from_first(self, tensors: Iterator[torch.Tensor]) -> None:
        for tensor in tensors if self.size > 1 else ():
            dense = tensor.contiguous()
            dist.broadcast(dense, 0)
            tensor.copy_(dense)

    def barrier(self) -> None:
        if self.size > 1:
            dist.barrier()

    def leave(self) -> None:
        if self._store is not None:
            dist.destroy_process_group()


def choose_device(config: Config, placement: Placement, supervised: bool) -> torch.device:
    if supervised:
        asked = bool(config.resources.gpus)
    else:
        asked = "SLURM_GPUS_ON_NODE" in os.environ or torch.cuda.is_available()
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


def _meet(run: Run, placement: Placement) -> dist.Store:
    """Rank 0 listens on a port that the system says is free, and leaves its address in the run directory."""
    if placement.size == 1:
        return dist.HashStore()
    if placement.starter == "torchrun":
        store, _, _ = next(dist.rendezvous("env://", timeout=timedelta(seconds=JOIN_SECONDS)))
        return dist.PrefixStore(f"launcher-{placement.launch}", store)
    path = run.events / f"address-{placement.launch}.json"
    timeout = timedelta(seconds=JOIN_SECONDS)
    if placement.rank == 0:
        host = _own_address(placement)
        server = _listen(host)
        port = server.getsockname()[1]
        write_json(path, [host, port], durable=False)
        try:
            return dist.TCPStore(host, port, placement.size, True, timeout, master_listen_fd=server.detach())
        finally:
            path.unlink()
    deadline = time.monotonic() + JOIN_SECONDS
    while path.name not in os.listdir(path.parent):  # listing refreshes NFS's cache
        if time.monotonic() > deadline:
            raise UserError(f"Rank {placement.rank} never saw {path}. Put the run directory on a shared file system.")
        time.sleep(0.02 + placement.size / 1000)
    host, port = json.loads(path.read_bytes())
    return dist.TCPStore(host, port, placement.size, False, timeout)


def _own_address(placement: Placement) -> str:
    if placement.starter == "local" or os.environ.get("SLURM_STEP_NUM_NODES", "1") == "1":
        return "127.0.0.1"
    try:
        return node_address(node_name())  # a node's name need not be a host name; this is how SLURM reaches it
    except (SlurmError, KeyError):  # in a container, say
        return socket.gethostname()


def _listen(host: str) -> socket.socket:
    try:
        family = socket.AF_INET6 if ipaddress.ip_address(host).version == 6 else socket.AF_INET
        return socket.create_server((host, 0), family=family, backlog=4096)
    except (ValueError, OSError):  # a host's own name often points at loopback, though only on that host
        if socket.has_dualstack_ipv6():
            return socket.create_server(("", 0), family=socket.AF_INET6, dualstack_ipv6=True, backlog=4096)
        return socket.create_server(("", 0), backlog=4096)
