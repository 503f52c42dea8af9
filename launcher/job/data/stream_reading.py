"""Reads one pass over a stream in chunks, in this process or in workers, from any position on."""

import copy
import logging
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count, islice
from typing import Any, NamedTuple

import torch

from launcher.core.digest import digest, quick_digest
from launcher.core.nested import INSIDE, walk
from launcher.core.owners import Holders, generators_in, holders_in
from launcher.core.random_state import set_state, state_of, states_of
from launcher.core.registry import is_stateful
from launcher.core.world import World
from launcher.errors import UserError
from launcher.job.data.loading import loading
from launcher.job.job import Job
from launcher.job.seeding import Use, mix, reseed, seed_all

_FIRST_ITEMS = 8  # in each of the two chunks that `find_reading` compares

_DIGESTED = (torch.Tensor, type(None), int, float, complex, str, bytes, set, frozenset)
_DECLARE = "Or, if each rank and worker reads a part of its own, set is_sharded = True on it."

log = logging.getLogger(__name__)


class Reading(NamedTuple):
    """How a rank reads a stream. Each of its readers has a copy of the stream, and gives a chunk in turn."""

    workers: int  # with 0, the one reader is the rank's own process
    reseeds: bool  # the stream's own generators start differently on each rank
    is_sharded: bool = False  # each reader gets other items
    shards_by_rank: bool = False
    uses_state: bool = False  # a reader first tries to find its position by load_state_dict
    repeats: bool = True  # its first items are the same each time that it is read


class Mark:
    """Where a reader is. No dataclass, so that the state's tensors stay where they are when a chunk is moved."""

    def __init__(
        self, chunks: int = 0, state: Any = None, generators: Any = None, last: str = "", start: Any = None, **_: Any
    ) -> None:
        self.chunks = chunks
        self.last = last  # the digest of the last chunk, which a resume reads again
        self.state = state  # the stream's, from before that chunk. With no digest, from after all chunks
        self.generators = generators or {}  # the states of those that the stream holds, at that same moment
        self.start = start  # the stream's at the start of the pass, if a new one would have another


@dataclass
class Position:
    epoch: int = 0
    marks: list[Mark] = field(default_factory=list)  # of each reader; none at the start of a pass
    next_reader: int = 0


class Chunk(NamedTuple):
    reader: int
    mark: Mark  # after this chunk
    made: Any


class Pass:
    """`make` turns a chunk's number and items into what the rank gets. Where it gives None, the reader has ended."""

    def __init__(
        self,
        stream: Any,
        reading: Reading,
        seed: int,
        rank: int,
        size: int,
        make: Callable[[int, list[Any]], Any],
        on_drift: Callable[[], object] = tuple,
    ) -> None:
        """`on_drift` is called in a reader whose mark has led to other items than it had read last."""
        self._stream, self._reading, self._seed, self._size, self._make = stream, reading, seed, size, make
        self._on_drift = on_drift
        self._readers = max(1, reading.workers)
        self._first_reader = rank * self._readers
        self._items: Iterator[Any] | None = None
        self._state: tuple[Any, Any] = None, None  # the stream's and its generators', after the latest chunk

    @contextmanager
    def chunks(self, position: Position, device: torch.device) -> Iterator[Iterator[Chunk]]:
        """Without moving `position` on."""
        self._epoch, self._marks = position.epoch, position.marks.copy() or [Mark()] * self._readers
        self._first_turn = position.next_reader
        if hasattr(self._stream, "set_epoch"):
            self._stream.set_epoch(position.epoch)
        with loading(self._read, count(), self._reading.workers, device) as results:
            yield self._until_all_have_ended(islice(results, self._first_turn, None))

    def _until_all_have_ended(self, results: Iterator[Chunk | None]) -> Iterator[Chunk]:
        ended_in_a_row = 0
        for chunk in results:
            ended_in_a_row = 0 if chunk else ended_in_a_row + 1
            if chunk:
                yield chunk
            elif ended_in_a_row == self._readers:
                return

    def _read(self, turn: int) -> Chunk | None:
        """A loader gives its workers their turns in order."""
        if turn < self._first_turn:
            return None
        reader = turn % self._readers
        if self._items is None:
            self._open(reader)
        mark, state = self._marks[reader], self._state
        items = self._take(reader, mark.chunks)
        last = quick_digest(_laid_open(items))  # first, since collating may change them
        made = self._make(mark.chunks, items) if items else None
        if made is None:
            self._items = iter(())
            return None
        self._note_state()
        self._marks[reader] = Mark(mark.chunks + 1, *state, last, mark.start)
        return Chunk(reader, self._marks[reader], made)

    def _open(self, reader: int) -> None:
        """A state that loses items, as a shuffle buffer's does, cannot be unloaded. So it is tried in a fork."""
        mark = self._marks[reader]
        first = mark.chunks - bool(mark.last)
        if mark.state is not None and (not mark.last or _holds_in_a_fork(lambda: self._go(reader, mark.state, first))):
            has_arrived = self._go(reader, mark.state, first)
        else:
            if mark.chunks > 1:
                log.info("Reading the stream's first %d batches of this epoch again.", mark.chunks)
            has_arrived = self._go(reader, mark.start, 0)
        if not has_arrived:
            self._on_drift()
        if mark.chunks:
            self._note_state()
        else:
            self._state = mark.state, None

    def _go(self, reader: int, state: Any, first: int) -> bool:
        """From the `state` before chunk `first` to the mark. Returns whether the last chunk is what it was."""
        mark, seed = self._marks[reader], mix(self._seed, Use.ORDER, self._epoch)
        self._generators = generators_in(_holders_of(self._stream))
        if self._epoch or self._reading.reseeds:
            reseed(self._generators.values(), seed)
        if state is not None:
            self._stream.load_state_dict(copy.deepcopy(state))
        for path in self._generators.keys() & mark.generators if first else ():
            set_state(self._generators[path], mark.generators[path])
        seed_all(seed)
        self._items, items = iter(self._stream), []
        for number in range(first, mark.chunks):
            items = self._take(reader, number)
        return mark.last in ("", quick_digest(_laid_open(items)), quick_digest(items))  # the last in stored runs

    def _take(self, reader: int, number: int) -> list[Any]:
        # The first seed is the same for all readers, since a stream may shuffle its files and then take its share.
        own = self._first_reader + reader if self._reading.is_sharded and number else 0
        seed_all(mix(self._seed, Use.SAMPLE, self._epoch, number, own))
        assert self._items is not None
        return list(islice(self._items, self._size))

    def _note_state(self) -> None:
        if self._reading.uses_state:
            self._state = copy.deepcopy(self._stream.state_dict()), states_of(self._generators)


def _holds_in_a_fork(check: Callable[[], bool]) -> bool:
    if child := os.fork():  # multiprocessing allows a loader's worker no child
        return os.waitpid(child, 0)[1] == 0
    holds = False
    try:
        torch.set_num_threads(1)  # the parent's threads are not here
        holds = check()
    except Exception as error:
        log.warning("The stream cannot go on from its state: %r.", error)
    finally:
        os._exit(0 if holds else 1)


def find_reading(stream: Any, source: str, workers: int, seed: int, world: World) -> Reading:
    """All ranks call it. It is read in forked processes only, so the rank's own copy stays untouched.

    Its first items only choose between two right ways. Readers that begin differently each give all their items, as
    in a plain loop. Those that begin alike have their items used once, and the ranks go on comparing them.
    """
    holders = _holders_of(stream)
    reseeds = len(set(world.gather(digest([state_of(each) for each in generators_in(holders).values()])))) > 1

    def first_chunks(readers: int) -> list[str]:
        one_pass = Pass(
            stream, Reading(readers, reseeds), seed, 0, _FIRST_ITEMS, lambda number, items: digest(_laid_open(items))
        )
        with one_pass.chunks(Position(), torch.device("cpu")) as chunks:
            return [chunk.made for chunk in islice(chunks, 2)]

    starts = world.gather(first := first_chunks(1))
    if not any(starts):
        raise UserError(f"{source} gives no items. Check its files.")
    repeats = all(world.gather(first == first_chunks(1)))
    by_rank = world.size > 1 and _shards_by_rank(stream, source, starts, repeats)
    by_worker = False
    if workers > 1 and (by_rank or world.size == 1):
        pair = first_chunks(2)
        by_worker = all(world.gather(len(set(pair)) == len(pair) if repeats else getattr(stream, "is_sharded", False)))
    # Hugging Face documents that a state leaves this buffer out, though the next items need not show it.
    has_a_buffer = any(type(each).__name__ == "BufferShuffledExamplesIterable" for each in holders.values())
    readers = workers if by_worker else min(workers, 1)
    return Reading(readers, reseeds, by_rank or by_worker, by_rank, is_stateful(stream) and not has_a_buffer, repeats)


def _shards_by_rank(stream: Any, source: str, starts: list[list[str]], repeats: bool) -> bool:
    if (declared := getattr(stream, "is_sharded", None)) is not None:
        return bool(declared)
    if not repeats:
        raise UserError(
            f"{source} gives other items each time that it is read, so it cannot be told whether the ranks share them "
            f"out. Seed its shuffling. {_DECLARE}"
        )
    return any(start != starts[0] for start in starts)


def ranks_have_parted(source: str) -> UserError:
    return UserError(
        f"{source} was taken to have the same items on all ranks, and now gives them different ones. Have all read the "
        f"whole in one seeded order. {_DECLARE}"
    )


def _holders_of(stream: Any) -> Holders:
    return holders_in({"": stream}, lambda each: not isinstance(each, Job))


def _laid_open(items: list[Any]) -> Any:
    """With what would be pickled of each object that a digest knows only by its class, such as a path or a graph."""
    seen: dict[int, Any] = {}

    def visit(value: Any, key: object) -> Any:
        if isinstance(value, list | tuple):
            return value if {int, float, str}.issuperset(map(type, value)) else INSIDE
        if isinstance(value, Mapping):
            return walk(dict(value), visit) if type(value) is not dict else INSIDE
        if isinstance(value, _DIGESTED) or hasattr(value, "tobytes") or callable(value) or id(value) in seen:
            return value
        seen[id(value)] = value
        with suppress(TypeError):
            return walk(value.__reduce_ex__(2)[1:3], visit)
        return value

    return walk(items, visit)
