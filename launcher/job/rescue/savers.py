"""Takes each rank's note on a step to the savers, the two ranks that would save it: the first and the last.

Each of them runs a TCPStore, which takes notes in without Python. Sending waits for no answer, and so for no rank.
"""

import hashlib
import hmac
import ipaddress
import os
import pickle
import socket
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist

from launcher.core.rank import RankSession
from launcher.core.rendezvous import listen
from launcher.job.rescue.packing import Packed, Torn
from launcher.job.tally import Sums
from launcher.slurm.environment import node_name

CONNECT_TIME = timedelta(seconds=60)
MAX_NOTE_BYTES = 7 * 2**20  # the store refuses more than 8 MiB

_SEAL_BYTES = 32


class Note(NamedTuple):
    """What only one rank knows of a boundary between steps."""

    serial: int  # counts the boundaries, alike on all ranks
    state: Packed
    is_dispensable: bool  # it has nothing of its own but `sums`
    sums: Sums  # of the values to log
    unlogged: tuple[Sums, dict[str, float]]  # the sums and values that wait on rank 0 for the next line
    gathers: int  # how often those had been taken to rank 0


class Savers:
    def __init__(self, session: RankSession) -> None:
        """All ranks call it."""
        world = self._world = session.world
        self.includes_this_rank = world.rank in (0, world.size - 1)
        self._own: dist.TCPStore | None = None
        self._others: list[Any] = []
        if world.size == 1:
            return
        nodes, hosts, secrets = zip(
            *world.gather((node_name(), _address_towards(world.first_host), os.urandom(16))), strict=True
        )
        self._secret, own_address = secrets[0], None
        if self.includes_this_rank:
            session.rank_attempt.nodes = list(nodes)
            # A node's own name may stand for loopback, though only on that node.
            is_hidden = ipaddress.ip_address(hosts[0]).is_loopback and hosts[0] != hosts[-1]
            own_address = self._serve(world.first_host if world.is_first and is_hidden else hosts[world.rank])
        for address in world.gather(own_address):
            if address not in (None, own_address):
                self._connect(address, session)

    def send(self, note: Note) -> None:
        if not self._others:
            return
        data = pickle.dumps(tuple(note), pickle.HIGHEST_PROTOCOL)
        if len(data) > MAX_NOTE_BYTES:
            raise Torn("the buffers and the callbacks' state are too large to pass on in each step")
        sealed = self._seal(data) + data
        for store in self._others:
            try:
                store.set(f"{self._world.rank}/{note.serial % 2}", sealed)  # a rank may be one ahead of a saver
            except RuntimeError:  # that saver is gone, which the next collective will show
                self._others = [other for other in self._others if other is not store]

    def received(self, rank: int, serial: int) -> Note | None:
        key = f"{rank}/{serial % 2}"
        if self._own is None or not self._own.check([key]):
            return None
        sealed = self._own.get(key)
        seal, data = sealed[:_SEAL_BYTES], sealed[_SEAL_BYTES:]
        if not hmac.compare_digest(seal, self._seal(data)):  # anyone who reaches the port can write to a store
            return None
        note = Note(*pickle.loads(data))
        return note if note.serial == serial else None

    def close(self) -> None:
        self._own, self._others = None, []

    def _seal(self, data: bytes) -> bytes:
        return hashlib.blake2b(data, key=self._secret, digest_size=_SEAL_BYTES).digest()

    def _serve(self, host: str) -> tuple[str, int]:
        server = listen(host)
        port = server.getsockname()[1]
        self._own = dist.TCPStore(
            host, port, is_master=True, timeout=CONNECT_TIME, wait_for_workers=False, master_listen_fd=server.detach()
        )
        return host, port

    def _connect(self, address: tuple[str, int], session: RankSession) -> None:
        try:
            self._others.append(dist.TCPStore(*address, timeout=CONNECT_TIME))
        except RuntimeError:
            session.progress.remark(
                f"{address[0]} cannot be reached, so survivors may not be able to save after a fault."
            )


def _address_towards(host: str) -> str:
    """This machine's address on the way to `host`. Nothing is sent."""
    family, *_, address = min(socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM))  # IPv4 sorts first
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)
        return probe.getsockname()[0]
