"""Takes what only one rank has of a snapshot to the savers, the two ranks that would save it: the first and the last.

Each of them runs a store, which takes notes in without Python. Sending waits for no answer, and so for no rank.
What was sent outlives its sender, where a collective would fail for all.
"""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist

from launcher.config.section import Key
from launcher.core.nested import from_bytes, to_bytes
from launcher.core.registry import Entry, Scope
from launcher.core.snapshot import Bits, Outline, Snapshot, TooLarge
from launcher.core.world import World, listen

CONNECT_TIME = timedelta(seconds=60)
MAX_NOTE_BYTES = 7 * 2**20  # a store refuses more than 8 MiB
VERSIONS = 3  # that a store keeps: a rank may be a step ahead of a saver, which may need the step before


class Note(NamedTuple):
    copies: dict[Key, Any]
    outlines: dict[Key, Outline]
    own: dict[Key, list[Bits]]
    replicas: Sequence[int]  # for each entry, a sum of the bits that the rank takes the savers to have too

    @property
    def sent(self) -> list[Key]:
        return [*self.copies, *self.outlines]

    def is_empty_at(self, key: Key) -> bool:
        return _is_empty(self.copies[key] if key in self.copies else self.outlines[key].structure)


def _is_empty(state: Any) -> bool:
    return state is None or (isinstance(state, dict) and all(map(_is_empty, state.values())))


class Notes:
    def __init__(self, world: World, remark: Callable[[str], None]) -> None:
        """All ranks call it."""
        self._world = world
        self._scopes = (Scope.PER_RANK, Scope.FIRST_RANK) if world.is_first else (Scope.PER_RANK,)
        self._lasting: dict[Key, tuple[Any, bytes, int]] = {}  # what was last sent of an entry, its bytes and version
        self._references: dict[Key, tuple[str, bytes]] = {}  # where the stores have that, and its signature
        self._lasting_index: tuple[str, bytes] = "", b""
        self._stored: dict[Key, Any] = {}  # the very objects that those are of
        self._entries: list[Entry] = []
        self._sent = self._indices = 0
        self._own: Any = world.store.clone() if world.is_first else None  # a wait would block a shared connection
        self._others: list[Any] = [] if world.is_first else [world.store.clone()]
        host, address = world.own_address(), None
        if world.rank == world.size - 1:
            server = listen(host)
            address = host, server.getsockname()[1]
            self._own = dist.TCPStore(*address, None, True, CONNECT_TIME, False, master_listen_fd=server.detach())
        if (last := world.gather(address)[-1]) and not address:
            try:
                self._others.append(dist.TCPStore(*last, timeout=CONNECT_TIME))
            except dist.DistError:
                remark(f"{last[0]} cannot be reached, so survivors may not be able to save after a fault.")

    def send(self, snapshot: Snapshot, own: list[list[Bits]]) -> None:
        """`own` are the snapshot's copies, on the CPU. What is as in the last note is not sent again."""
        values: dict[str, bytes] = {}
        fresh, tensors = {}, {}
        if snapshot.copied_entries is not self._entries:
            self._entries = snapshot.copied_entries
            self._copies = [(index, each.key) for index, each in enumerate(self._entries) if each.scope in self._scopes]
            entries = (each.layout.entry for each in snapshot.taken)
            self._taken = [(index, each.key) for index, each in enumerate(entries) if each.scope in self._scopes]
        for index, key in self._copies:
            if (state := snapshot.copies[index]) is not self._stored.get(key, self) and not self._is_lasting(
                key, state, values
            ):
                fresh[key] = state
        for index, key in self._taken:
            tensors[key], outline = own[index], snapshot.taken[index].layout.outline
            if outline is not self._stored.get(key) and not self._is_lasting(key, outline, values):
                fresh[key] = (*outline,)
        if values:
            self._indices += 1
            self._lasting_index = self._put(f"index/{self._indices % VERSIONS}", to_bytes(self._references), values)
        self._sent += 1
        name = f"note/{self._world.rank}/{self._sent % VERSIONS}"
        note = (snapshot.step, snapshot.moment), self._lasting_index, fresh, tensors, snapshot.replicas
        values[name] = self._world.signed(name, to_bytes(note))
        if sum(map(len, values.values())) > MAX_NOTE_BYTES:
            raise TooLarge("the state that differs between ranks is too large to pass on in each step")
        for store in self._others:
            try:
                store.multi_set([*values], [*values.values()])
            except dist.DistError:  # that saver is gone, which the next collective will show
                self._others = [other for other in self._others if other is not store]

    def received(self, rank: int, snapshot: Snapshot) -> Note | None:
        """That rank's note on the same moment."""
        for name in (f"note/{rank}/{version}" for version in range(VERSIONS)):
            if not self._own.check([name]) or not (data := self._world.verified(name, self._own.get(name))):
                continue
            moment, index, fresh, own, replicas = from_bytes(data)
            if moment != (snapshot.step, snapshot.moment):
                continue
            try:
                states = {key: self._get(*each) for key, each in self._get(*index).items() if key not in fresh} | fresh
            except LookupError:  # the rank has gone on too far
                return None
            copies = {key: state for key, state in states.items() if key not in own}
            return Note(copies, {key: Outline(*states[key]) for key in own}, own, replicas)
        return None

    def close(self) -> None:
        self._own, self._others = None, []

    def _is_lasting(self, key: Key, state: Any, values: dict[str, bytes]) -> bool:
        """Whether the stores have this state apart from the note. It is put there once two notes in a row have it."""
        last, data, version = self._lasting.get(key, (self, b"", 0))
        if state is not last:
            now = to_bytes((*state,) if isinstance(state, Outline) else state)
            self._lasting[key] = state, now, version
            if now != data:
                self._references.pop(key, None)
                self._stored.pop(key, None)
                return False
        if key not in self._references:
            self._lasting[key] = state, data, version + 1
            self._references[key] = self._put(f"{key}/{version % VERSIONS}", data, values)
        self._stored[key] = state
        return True

    def _put(self, name: str, data: bytes, values: dict[str, bytes]) -> tuple[str, bytes]:
        name = f"note/{self._world.rank}/{name}"
        values[name] = data
        return name, self._world.signature(name, data)

    def _get(self, name: str, signature: bytes) -> Any:
        if not name:
            return {}
        if (data := self._world.verified(name, signature + self._own.get(name))) is None:
            raise LookupError(name)
        return from_bytes(data)
