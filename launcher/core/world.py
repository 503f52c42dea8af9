"""The ranks of one start, which find each other through the run directory and talk through rank 0's key-value store.

So they need no process group, do not care when a script makes or destroys its own, and never touch a GPU's stream.
Anyone who reaches the port can write to a store, so each value is signed with a secret that only the owner can read.
"""

import hashlib
import hmac
import ipaddress
import os
import socket
import struct
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import torch
import torch.distributed as dist

from launcher.core.failures import RanksApart
from launcher.core.nested import as_plain, from_bytes, to_bytes
from launcher.core.placement import Placement
from launcher.errors import UserError
from launcher.runs import protocol
from launcher.runs.directory import Run
from launcher.slurm.environment import is_in_a_job, own_address

FOR_EVER = timedelta(days=7)
JOIN_TIME = timedelta(minutes=30)
LOOKS_PER_SECOND = 250  # for rank 0's address, by all ranks together
PIECE_BYTES = 4 * 2**20  # a store refuses a request of more than 8 MB
LOOPBACK = "127.0.0.1"

_SIGNATURE_BYTES = 16
_PIECE = struct.Struct("<II")  # its rank and its length

Value = TypeVar("Value")


class World:
    """All ranks make the same calls in the same order. What they pass arrives in the plain form of a checkpoint."""

    def __init__(self, rank: int = 0, size: int = 1, store: Any = None, secret: bytes = b"") -> None:
        self.rank, self.size, self.store, self._secret = rank, size, store, secret
        self.is_first = rank == 0
        self.device = torch.device("cpu")
        self.timeout = FOR_EVER  # of a wait for the others
        self._round = 0
        self._announced: Any = None

    @classmethod
    def meet(cls, run: Run, placement: Placement) -> "World":
        """Rank 0 listens on a port that the system says is free, and leaves its address in the run directory."""
        if placement.size == 1:
            return cls()
        if placement.rank > 0:
            host, port, secret = wait_for_address(run, placement)
            return cls(
                placement.rank, placement.size, dist.TCPStore(host, port, placement.size, False, JOIN_TIME), secret
            )
        path = address_file(run, placement)
        host, secret = _first_host(placement), os.urandom(32)
        server = listen(host)
        port = server.getsockname()[1]
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:  # which only its owner can read
            file.write(msgspec.json.encode([host, port, secret]))
        os.replace(file.name, path)
        try:
            store = dist.TCPStore(host, port, placement.size, True, JOIN_TIME, master_listen_fd=server.detach())
        finally:
            path.unlink()
        return cls(0, placement.size, store, secret)

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value, on every rank."""
        self.announce(value)
        return self.collect()

    def gather_on_first(self, value: Value) -> list[Value]:
        """Every rank's value on rank 0. The others get nothing, and do not wait."""
        self.announce(value)
        return self.collect() if self.is_first else []

    def from_first(self, compute: Callable[[], Value]) -> Value:
        """Rank 0 computes a value for all, however long that takes."""
        self.announce(compute() if self.is_first else None)
        return self.collect(FOR_EVER)[0]

    def barrier(self) -> None:
        self.gather(None)

    @contextmanager
    def first_goes_first(self) -> Iterator[None]:
        if not self.is_first:
            self.from_first(lambda: None)
        yield
        if self.is_first:
            self.barrier()

    def announce(self, value: Any) -> None:
        """The half of `gather` that does not wait."""
        self._announced = value
        if self.store:
            self._send(to_bytes(as_plain(value)))

    def collect(self, timeout: timedelta | None = None) -> list[Any]:
        """The other half."""
        if self.store is None:
            return [self._announced]
        key = f"round-{self._round}"
        self.store.wait([f"{key}/ready"], timeout or self.timeout)
        pieces, signed, start = memoryview(self.store.get(key)), [bytearray() for _ in range(self.size)], 0
        while start < len(pieces):
            rank, length = _PIECE.unpack_from(pieces, start)
            start += _PIECE.size + length
            signed[rank] += pieces[start - length : start]
        values = []
        for rank, each in enumerate(signed):
            if (data := self.verified(f"{key}/{rank}", each)) is None:
                raise RuntimeError("Something other than a rank of this run has written to the ranks' store.")
            if not data:
                raise RanksApart(f"Rank {rank} has failed.")
            values.append(self._announced if rank == self.rank else from_bytes(data))
        return values

    def have_all_announced(self) -> bool:
        """Whether `collect` would return at once."""
        return self.store is None or self.store.check([f"round-{self._round}/ready"])

    def for_thread(self, name: str) -> "World":
        """The same ranks, with a connection and an order of calls of their own."""
        store = self.store and dist.PrefixStore(name, self.store.clone())
        world = World(self.rank, self.size, store, self.signature(name, b""))
        world.timeout = self.timeout
        return world

    def abandon(self) -> None:
        """Spares the others a wait for this rank, which has failed."""
        if self.store:
            with suppress(dist.DistError):  # rank 0 has gone, which tells them too
                self._send(b"")

    def any_has_raised(self, flag: str, raise_it: bool) -> bool:
        """A flag that ranks can share while they are out of step with each other."""
        if self.store is None:
            return raise_it
        key = self.signature(flag, b"").hex()
        if raise_it:
            self.store.set(key, "")
        return self.store.check([key])

    def leave(self) -> None:
        """Ends this rank's use of the store. Rank 0 serves it, so that waits for the others."""
        self.gather_on_first(None)

    def signature(self, subject: str, data: bytes) -> bytes:
        signer = hashlib.blake2b(subject.encode() + b"\0", key=self._secret, digest_size=_SIGNATURE_BYTES)
        signer.update(data)
        return signer.digest()

    def signed(self, subject: str, data: bytes) -> bytes:
        return self.signature(subject, data) + data

    def verified(self, subject: str, signed: bytes | bytearray) -> bytes | None:
        signature, data = signed[:_SIGNATURE_BYTES], bytes(signed[_SIGNATURE_BYTES:])
        return data if hmac.compare_digest(signature, self.signature(subject, data)) else None

    def own_address(self) -> str:
        """This machine's address on the way to the other ranks. All ranks call it, and nothing is sent to them."""
        own = _address_towards(self.store.host)
        # A node's own name may stand for loopback, though only on that node. So rank 0 goes by the way to another.
        others = [each for each in self.gather(own) if not ipaddress.ip_address(each).is_loopback]
        return _address_towards(others[0]) if others and ipaddress.ip_address(own).is_loopback else own

    def _send(self, data: bytes) -> None:
        self._round += 1
        key = f"round-{self._round}"
        signed = self.signed(f"{key}/{self.rank}", data)
        for start in range(0, len(signed), PIECE_BYTES):
            piece = signed[start : start + PIECE_BYTES]
            self.store.append(key, _PIECE.pack(self.rank, len(piece)) + piece)
        if self.store.add(f"{key}/arrivals", 1) == self.size:
            for part in ("", "/arrivals", "/ready"):  # all ranks are here, so none still reads the round before
                self.store.delete_key(f"round-{self._round - 1}{part}")
            self.store.set(f"{key}/ready", "")


def address_file(run: Run, placement: Placement) -> Path:
    start = (os.environ.get(protocol.ATTEMPT), placement.launch, os.environ.get("MASTER_PORT"))
    return run.events / f"address-{'-'.join(filter(None, start))}.json"


def wait_for_address(run: Run, placement: Placement) -> tuple[str, int, bytes]:
    deadline = time.monotonic() + JOIN_TIME.total_seconds()
    while time.monotonic() < deadline:
        path = address_file(run, placement)  # rank 0 may still be making the run
        with suppress(FileNotFoundError, ConnectionRefusedError):  # the second: a start that was killed has left it
            os.close(os.open(path.parent, os.O_RDONLY))  # or NFS would go on saying that the file is absent
            host, port, secret = msgspec.json.decode(path.read_bytes(), type=tuple[str, int, bytes])
            socket.create_connection((host, port)).close()
            return host, port, secret
        time.sleep(0.02 + placement.size / LOOKS_PER_SECOND)
    raise UserError(f"Rank {placement.rank} never saw {path}. Put the run directory on a shared file system.")


def listen(host: str) -> socket.socket:
    try:
        family = socket.AF_INET6 if ipaddress.ip_address(host).version == 6 else socket.AF_INET
        return socket.create_server((host, 0), family=family, backlog=4096)
    except (ValueError, OSError):  # a host's own name often points at loopback, though only on that host
        if socket.has_dualstack_ipv6():
            return socket.create_server(("", 0), family=socket.AF_INET6, dualstack_ipv6=True, backlog=4096)
        return socket.create_server(("", 0), backlog=4096)


def _first_host(placement: Placement) -> str:
    """Where the others reach rank 0."""
    master = os.environ.get("MASTER_ADDR")
    if placement.starter == "local" or os.environ.get("LOCAL_WORLD_SIZE") == str(placement.size):
        return LOOPBACK
    if placement.starter == "slurm" or (master is None and is_in_a_job()):
        return own_address()
    return LOOPBACK if master == "localhost" else master or socket.gethostname()


def _address_towards(host: str) -> str:
    family, *_, address = min(socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM))  # IPv4 sorts first
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)
        return probe.getsockname()[0]
