"""Takes what only one rank has of a snapshot to the savers, the two ranks that would save it: the first and the last.

A saver on the rank's machine shares memory with it. For other ranks it runs a store, which takes notes in without
Python. Sending waits for no rank, and what was sent outlives its sender, where a collective would fail for all.
"""

import marshal
import mmap
import os
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple

import google_crc32c
import torch.distributed as dist

from launcher.config.section import Key
from launcher.core.nested import from_bytes, to_bytes
from launcher.core.registry import Scope
from launcher.core.snapshot import Bits, Outline, Plan, Snapshot, TooLarge
from launcher.core.world import World, listen

CONNECT_TIME = timedelta(seconds=60)
MAX_NOTE_BYTES = 7 * 2**20  # a store refuses more than 8 MiB
VERSIONS = 3  # that are kept: a rank may be a step ahead of a saver, which may need the step before

Parts = dict[Key, bytes]  # a note: each entry's state or outline, and under `_HEAD` the rest

_HEAD: Key = ()
_SLOT_BYTES = 2**23
_SLOT_HEADER = struct.Struct("<II")  # a note's length and checksum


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
    if isinstance(state, dict):
        return all(map(_is_empty, state.values()))
    return state is None or (isinstance(state, list) and not state)


class Notes:
    def __init__(self, world: World, remark: Callable[[str], None]) -> None:
        """All ranks call it."""
        self._scopes = (Scope.PER_RANK, Scope.FIRST_RANK) if world.is_first else (Scope.PER_RANK,)
        self._plan: Plan | None = None
        self._parts: Parts = {}
        self._encoded: dict[Key, Any] = {}  # the very objects that those are of
        self._memory = _SharedMemory(world)
        near = world.gather([world.rank, *self._memory.others])
        far = {saver: {*range(world.size)} - {*near[saver]} for saver in (0, world.size - 1)}
        self._stores = _Stores(world, far, remark)
        self._ways: list[_SharedMemory | _Stores] = []
        if any(world.rank in near[saver][1:] for saver in far):
            self._ways.append(self._memory)
        if any(world.rank in ranks for ranks in far.values()):
            self._ways.append(self._stores)

    def send(self, snapshot: Snapshot, results: list[Any]) -> None:
        """`results` are the snapshot's, with its own bits on the CPU."""
        if snapshot.plan is not self._plan:
            self._follow(snapshot.plan)
        parts, encoded = self._parts, self._encoded
        for key, index in self._copies:
            if (state := results[index]) is not encoded.get(key, self):
                encoded[key], parts[key] = state, to_bytes(state)
        own = {key: results[place] for key, place in self._own}
        parts[_HEAD] = to_bytes((snapshot.step, snapshot.moment, own, snapshot.replicas))
        if sum(map(len, parts.values())) > MAX_NOTE_BYTES:
            raise TooLarge("the state that differs between ranks is too large to pass on in each step")
        for way in self._ways:
            way.put(parts)

    def received(self, rank: int, snapshot: Snapshot) -> Note | None:
        """That rank's note on the same moment."""
        for parts in (self._memory if rank in self._memory.others else self._stores).notes_of(rank):
            step, moment, own, replicas = from_bytes(parts.pop(_HEAD))
            if (step, moment) == (snapshot.step, snapshot.moment):
                states = {key: from_bytes(data) for key, data in parts.items()}
                outlines = {key: Outline(*states.pop(key)) for key in own}
                return Note(states, outlines, own, replicas)
        return None

    def close(self) -> None:
        self._memory.close()
        self._stores.close()

    def _follow(self, plan: Plan) -> None:
        self._plan, self._own = plan, []
        self._copies = [(entry.key, index) for index, entry in enumerate(plan.copied) if entry.scope in self._scopes]
        for layout, place in zip(plan.layouts, plan.own, strict=True):
            if layout.entry.scope in self._scopes:
                self._own.append((key := layout.entry.key, place))
                if layout.outline is not self._encoded.get(key):
                    self._encoded[key], self._parts[key] = layout.outline, to_bytes((*layout.outline,))
        for key in self._encoded.keys() - {key for key, _ in (*self._copies, *self._own)}:
            del self._encoded[key], self._parts[key]


class _SharedMemory:
    """A file without a path, which only the owner's processes can open, and which ends with the last that has it."""

    def __init__(self, world: World) -> None:
        self._sent = 0
        self.others: dict[int, mmap.mmap] = {}  # on a saver: those of the ranks that it can open
        self._file: int | None = None
        own = None
        with suppress(OSError, AttributeError):  # some builds of Python lack the call, and the stores then serve
            self._file = os.memfd_create(name := f"launcher-{os.urandom(16).hex()}")
            os.ftruncate(self._file, VERSIONS * _SLOT_BYTES)
            self._own, own = mmap.mmap(self._file, 0), (f"/proc/{os.getpid()}/fd/{self._file}", name)
        files = world.gather(own)
        if world.rank in (0, world.size - 1):
            opened = {rank: _open(*file) for rank, file in enumerate(files) if file and rank != world.rank}
            self.others = {rank: memory for rank, memory in opened.items() if memory}

    def put(self, parts: Parts) -> None:
        self._sent += 1
        data = marshal.dumps(parts)
        self._own.seek(self._sent % VERSIONS * _SLOT_BYTES)
        self._own.write(_SLOT_HEADER.pack(len(data), google_crc32c.value(data)))
        self._own.write(data)

    def notes_of(self, rank: int) -> Iterator[Parts]:
        memory = self.others[rank]
        for start in range(0, len(memory), _SLOT_BYTES):
            length, checksum = _SLOT_HEADER.unpack_from(memory, start)
            data = memory[start + _SLOT_HEADER.size : start + _SLOT_HEADER.size + length]
            if data and google_crc32c.value(data) == checksum:  # the rank may have died as it wrote
                yield marshal.loads(data)

    def close(self) -> None:
        file, self._file, self.others = self._file, None, {}
        if file is not None:
            os.close(file)


def _open(path: str, name: str) -> mmap.mmap | None:
    with suppress(OSError):
        if name in os.readlink(path):  # or else the rank is on another machine, and this is some other process's file
            with open(path, "rb") as file:
                return mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    return None


class _Stores:
    """They get only the parts that have changed, and a signed list of where all parts are."""

    def __init__(self, world: World, far: dict[int, set[int]], remark: Callable[[str], None]) -> None:
        """`far` has, for each saver, the ranks that need its store."""
        self._world, self._sent, last = world, 0, world.size - 1
        self._stored: dict[Key, tuple[bytes, int]] = {}  # each part as it was last sent, and its version
        self._places: dict[Key, tuple[str, bytes]] = {}  # its name in the stores, and its signature
        self._own: Any = world.store.clone() if world.is_first and far[0] else None  # a wait blocks a connection
        self._others: list[Any] = [world.store.clone()] if world.rank in far[0] else []
        if not far[last]:
            return
        host, address = world.own_address(), None
        if world.rank == last:
            server = listen(host)
            address = host, server.getsockname()[1]
            self._own = dist.TCPStore(*address, None, True, CONNECT_TIME, False, master_listen_fd=server.detach())
        if (address := world.gather(address)[-1]) and world.rank in far[last]:
            try:
                self._others.append(dist.TCPStore(*address, timeout=CONNECT_TIME))
            except dist.DistError:
                remark(f"{address[0]} cannot be reached, so survivors may not be able to save after a fault.")

    def put(self, parts: Parts) -> None:
        world, values = self._world, {}
        for key, data in parts.items():
            stored, version = self._stored.get(key, (None, 0))
            if data != stored:
                values[name := f"note/{world.rank}/{key}/{version % VERSIONS}"] = data
                self._stored[key], self._places[key] = (data, version + 1), (name, world.signature(name, data))
        self._sent += 1
        name = f"note/{world.rank}/{self._sent % VERSIONS}"
        values[name] = world.signed(name, marshal.dumps({key: self._places[key] for key in parts}))
        for store in self._others:
            try:
                store.multi_set([*values], [*values.values()])
            except dist.DistError:  # that saver is gone, which the next collective will show
                self._others = [other for other in self._others if other is not store]

    def notes_of(self, rank: int) -> Iterator[Parts]:
        store, verified = self._own, self._world.verified
        for name in (f"note/{rank}/{version}" for version in range(VERSIONS)):
            if store.check([name]) and (listed := verified(name, store.get(name))):
                places = marshal.loads(listed)
                stored = zip(places.items(), store.multi_get([place for place, _ in places.values()]), strict=True)
                parts = {key: part for (key, (at, sign)), data in stored if (part := verified(at, sign + data))}
                if len(parts) == len(places):  # or the rank has gone on since
                    yield parts

    def close(self) -> None:
        self._own, self._others = None, []
