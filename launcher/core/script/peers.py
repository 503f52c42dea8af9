"""A script's ranks, which talk through a key-value store.

So they need no process group, do not care when the script makes or destroys its own, and never touch a GPU's stream.
"""

import io
import os
import pickle
from collections.abc import Callable
from itertools import count
from typing import Any

import torch
import torch.distributed as dist

from launcher.core.world import FOR_EVER, Value, World

PIECE_BYTES = 4 * 2**20  # a TCPStore refuses a request of more than 8 MB

_joins = count()


def place_in_script() -> tuple[int, int]:
    """This rank and the number of ranks, by the script's process group or else by torchrun's variables."""
    if dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    if "RANK" in os.environ and "MASTER_ADDR" in os.environ:
        return int(os.environ["RANK"]), int(os.environ.get("WORLD_SIZE", 1))
    return 0, 1


class Peers(World):
    _store: Any  # the stubs of Store lack some of its methods

    def __init__(self, rank: int, size: int, store: dist.Store | None, server: dist.Store | None = None) -> None:
        super().__init__(rank, size, torch.device("cpu"), store)
        self._server = server  # on rank 0 it may serve the store, and only for as long as it is held
        self._round = 0
        self._announced: Any = None

    @classmethod
    def find(cls) -> "Peers":
        rank, size = place_in_script()
        if size == 1:
            return cls(0, 1, None)
        if dist.is_initialized():
            shared: Any = dist.group.WORLD.get_group_store()  # type: ignore[union-attr]
        else:
            shared, _, _ = next(dist.rendezvous("env://"))  # a group that is made later shares this server
        store = shared.clone()  # a connection of our own, since waiting blocks it
        store.set_timeout(FOR_EVER)
        # torchrun's store outlives its restarts.
        prefix = f"launcher-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}-{next(_joins)}"
        return cls(rank, size, dist.PrefixStore(prefix, store), shared)

    def announce(self, value: Any) -> None:
        """The half of `gather` that does not wait. `collect` must come before the next one."""
        self._announced = value
        if self._store is None:
            return
        self._round += 1
        self._store.append(f"{self._round}/values", pickle.dumps((self.rank, value)))
        if self._store.add("arrivals", 1) == self._round * self.size:
            self._store.set(f"{self._round}/ready", "")
            for key in ("values", "ready"):  # all ranks are here, so all have read the round before
                self._store.delete_key(f"{self._round - 1}/{key}")

    def collect(self) -> list[Any]:
        if self._store is None:
            return [self._announced]
        self._store.wait([f"{self._round}/ready"], FOR_EVER)
        values = io.BytesIO(self._store.get(f"{self._round}/values"))
        by_rank = dict(pickle.load(values) for _ in range(self.size))
        return [by_rank[rank] for rank in range(self.size)]

    def gather(self, value: Value) -> list[Value]:
        self.announce(value)
        return self.collect()

    def gather_on_first(self, value: Value) -> list[Value]:
        if self._store is None:
            return [value]
        keys = [f"{self._round}/from-{rank}" for rank in range(self.size)]
        if not self.is_first:
            data = pickle.dumps(value)
            for start in range(0, len(data), PIECE_BYTES):
                self._store.append(keys[self.rank], data[start : start + PIECE_BYTES])
        self.gather(None)
        if not self.is_first:
            return []
        values = [value, *map(pickle.loads, self._store.multi_get(keys[1:]))]
        for key in keys[1:]:
            self._store.delete_key(key)
        return values

    def gather_tensors_on_first(self, state: Any) -> list[Any]:
        """As `gather_on_first`, through torch.save: plain pickling fails on tensors of the rarer types."""
        if self.is_first:
            others = self.gather_on_first(b"")[1:]
            return [state, *(torch.load(io.BytesIO(data), weights_only=True) for data in others)]
        torch.save(state, data := io.BytesIO())
        self.gather_on_first(data.getvalue())
        return []

    def from_first(self, compute: Callable[[], Value]) -> Value:
        return self.gather(compute() if self.is_first else None)[0]  # type: ignore[return-value]

    def barrier(self) -> None:
        self.gather(None)

    def leave(self) -> None:
        """Ends this rank's use of the store. Rank 0 may be serving it, so that waits for the others."""
        if self._store is None:
            return
        if self.is_first:
            self._store.wait([f"gone-{rank}" for rank in range(1, self.size)], FOR_EVER)
        else:
            self._store.set(f"gone-{self.rank}", "")
