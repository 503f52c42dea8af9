"""The ranks as a group."""

import gc
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from launcher.core.placement import Placement
from launcher.core.rendezvous import meet
from launcher.runs.directory import Run
from launcher.supervisor.nccl import prepare_flight_recorder

Value = TypeVar("Value")

FOR_EVER = timedelta(days=7)


class World:
    def __init__(self, rank: int, size: int, device: torch.device, store: dist.Store | None) -> None:
        self.rank, self.size, self.device = rank, size, device
        self.is_first = rank == 0
        self.timeout = FOR_EVER  # of a collective
        self._store = store
        self._turns = 0
        self._cpu_group: Any = None  # for Python objects, where the default group is NCCL's

    @classmethod
    def join(cls, run: Run, placement: Placement, device: torch.device, timeout: timedelta) -> "World":
        """Makes the default process group, unless this is a single rank on the CPU."""
        on_gpu = device.type == "cuda"
        if on_gpu:
            torch.cuda.set_device(device)
            prepare_flight_recorder(run)
        if placement.size == 1 and not on_gpu:
            return cls(0, 1, device, None)
        store = meet(run, placement)
        dist.init_process_group(
            "nccl" if on_gpu else "gloo",
            store=store,
            rank=placement.rank,
            world_size=placement.size,
            timeout=timeout,
            device_id=device if on_gpu else None,
        )
        world = cls(placement.rank, placement.size, device, store)
        world.timeout = timeout
        if on_gpu and placement.size > 1:  # NCCL would connect rank 0 to every GPU, and make the host wait for its own
            world._cpu_group = dist.new_group(timeout=timeout, backend="gloo")
        return world

    @property
    def first_host(self) -> str:
        """The address at which the ranks have met."""
        store: Any = self._store
        while isinstance(store, dist.PrefixStore):
            store = store.underlying_store
        return store.host

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value, on every rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, self._cpu_group)
        return values

    def gather_on_first(self, value: Value) -> list[Value]:
        """Every rank's value on rank 0, and nothing on the others."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size if self.is_first else []
        dist.gather_object(value, values or None, group=self._cpu_group)
        return values

    def from_first(self, compute: Callable[[], Value]) -> Value:
        """Rank 0 computes a value for all."""
        with self.first_goes_first():
            box = [compute() if self.is_first else None]
        if self.size > 1:
            dist.broadcast_object_list(box, group=self._cpu_group)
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

    def copy_from_first(self, tensors: Iterable[torch.Tensor]) -> None:
        if self.size == 1:
            return
        for tensor in tensors:
            dense = tensor.contiguous()
            dist.broadcast(dense, 0)
            tensor.copy_(dense)

    def barrier(self) -> None:
        if self.size > 1:
            dist.barrier(self._cpu_group)

    def leave(self) -> None:
        """Ends the process group. The caller must have dropped whatever holds it, such as DDP.

        Otherwise gloo's threads live on, and can abort the process while Python shuts down.
        """
        if self._store is not None:
            self._cpu_group = None
            gc.collect()
            dist.destroy_process_group()
