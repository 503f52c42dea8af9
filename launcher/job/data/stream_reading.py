"""Reads one pass over a stream in chunks, in this process or in workers, from any position on."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count, islice
from typing import Any, NamedTuple

import torch

from launcher.core.digest import digest
from launcher.job.data.loading import loading
from launcher.job.job import Job
from launcher.job.objects.attributes import generators_in, holders_in, reseed
from launcher.job.seeding import Use, mix, seed_all


class Reading(NamedTuple):
    """How a rank reads a stream. Each of its readers has a copy of the stream, and gives a chunk in turn."""

    workers: int  # with 0, the one reader is the rank's own process
    is_sharded: bool = False  # each reader gets other items
    uses_state: bool = False  # a reader finds its position by load_state_dict, and not by skipping
    reseeds: bool = False  # the stream's own generators start differently on each rank


class Mark:
    """Where a reader is. No dataclass, so that the state's tensors stay where they are when a chunk is moved."""

    def __init__(self, chunks: int = 0, state: Any = None, last_item: str = "") -> None:
        self.chunks, self.state, self.last_item = chunks, state, last_item


@dataclass
class Position:
    epoch: int = 0
    marks: list[Mark] = field(default_factory=list)  # of each reader; none at the start of a pass
    next_reader: int = 0


class Chunk(NamedTuple):
    reader: int
    mark: Mark  # after this chunk
    made: Any
    has_drifted: bool  # skipping has led to another item than the one that was read last


class Pass:
    """`make` turns a chunk's number and items into what the rank gets. Where it gives None, the reader has ended."""

    def __init__(
        self, stream: Any, reading: Reading, seed: int, rank: int, size: int, make: Callable[[int, list[Any]], Any]
    ) -> None:
        self._stream, self._reading, self._seed, self._size, self._make = stream, reading, seed, size, make
        self._readers = max(1, reading.workers)
        self._first_reader = rank * self._readers
        self._items: Iterator[Any] | None = None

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
        has_drifted = self._items is None and not self._open(reader)
        number = self._marks[reader].chunks
        items = self._take(reader, number)
        made = self._make(number, items) if items else None
        if made is None:
            self._items = iter(())
            return None
        if self._reading.uses_state:
            self._marks[reader] = Mark(number + 1, state=copy.deepcopy(self._stream.state_dict()))
        else:
            self._marks[reader] = Mark(number + 1, last_item=digest(items[-1]))
        return Chunk(reader, self._marks[reader], made, has_drifted)

    def _open(self, reader: int) -> bool:
        """Goes to the reader's mark. Returns whether the stream has given what it gave before."""
        mark = self._marks[reader]
        seed = mix(self._seed, Use.ORDER, self._epoch)
        if self._epoch or self._reading.reseeds:
            reseed(generators_in(holders_in(self._stream, skip=Job)).values(), seed)
        if mark.state is not None:
            self._stream.load_state_dict(copy.deepcopy(mark.state))
        seed_all(seed)
        self._items = iter(self._stream)
        if mark.state is not None or not mark.chunks:
            return True
        for number in range(mark.chunks):
            items = self._take(reader, number)
        return bool(items) and digest(items[-1]) == mark.last_item

    def _take(self, reader: int, number: int) -> list[Any]:
        # The first seed is the same for all readers, since a stream may shuffle its files and then take its share.
        own = self._first_reader + reader if self._reading.is_sharded and number else 0
        seed_all(mix(self._seed, Use.SAMPLE, self._epoch, number, own))
        assert self._items is not None
        return list(islice(self._items, self._size))
