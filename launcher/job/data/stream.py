"""This rank's micro-batches for each step, from an IterableDataset. An epoch is one pass over it."""

import copy
import logging
from collections.abc import Iterator, Sized
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from launcher.core.rank import Rank
from launcher.errors import UserError
from launcher.job.data.batches import Batches
from launcher.job.data.feed import MicroBatch
from launcher.job.data.fingerprint import Description, describe_paths
from launcher.job.data.loading import moved
from launcher.job.data.sampler import Piece, pieces, pieces_of_step, share
from launcher.job.data.stream_probing import probe
from launcher.job.data.stream_reading import Chunk, Mark, Pass, Position
from launcher.job.job import Job, Progress
from launcher.job.seeding import mix
from launcher.job.world import object_from

log = logging.getLogger(__name__)


class StreamFeed:
    """It reads one chunk ahead, to know whether a step has ended its epoch."""

    def __init__(self, job: Job, stream: Any, rank: Rank) -> None:
        self._job, self._stream, self._train, self._world = job, stream, rank.config.train, rank.world
        self._remark = rank.progress.remark
        train = self._train
        train.check_sizes(None, self._world.size)
        if train.order not in ("shuffled", "fixed"):
            raise UserError(f"train.order={train.order} needs random access, but train_data() is a stream. Unset it.")
        self._found = probe(stream, "train_data()", train.workers, train.seed, self._world)
        self._reading = self._found.reading
        self.differs_by_rank = self._reading.is_sharded
        self._length = None if self._reading.is_sharded else _length_of(stream)
        train.check_sizes(self._length, self._world.size)
        self.total_steps = train.steps if self._length is None else train.total_steps(self._length)
        self._steps_per_epoch = 0 if self._length is None else train.steps_per_epoch(self._length)
        self._position, self._first_step = Position(), 0  # of the present epoch
        self._loader = ExitStack()
        self._chunks: Iterator[Chunk] | None = None
        self._say_how_it_is_read()

    def micro_batches(self, step: int) -> Iterator[MicroBatch]:
        if self._chunks is None:
            self._open()
        chunk = self._next
        own = [] if chunk is None else chunk.made
        yield from self._with_fillers(own)
        if chunk:
            self._move_past(chunk)
        self._look_ahead()
        if not any(self._passes):
            self._end_epoch(step + 1)
        elif self._length is not None and step + 1 - self._first_step == self._steps_per_epoch:
            self._remark(
                f"train_data() has more items than its length of {self._length}, by which the run was planned."
            )

    def progress(self, step: int) -> Progress:
        return Progress(step, self._position.epoch, self.total_steps, self._steps_per_epoch)

    def is_between_epochs(self, step: int) -> bool:
        return step == self._first_step

    def describe(self) -> Description:
        """Its items are compared where a resume skips over them."""
        return {"samples": 0, "digest": "", "repeats": False, **describe_paths(self._job)}

    def state_dict(self) -> dict[str, Any]:
        position = self._position
        return {
            "layout": self._layout(),
            "epoch": position.epoch,
            "first_step": self._first_step,
            "steps_per_epoch": self._steps_per_epoch,
            "marks": [vars(mark) for mark in position.marks],
            "next_reader": position.next_reader,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._first_step, self._steps_per_epoch = state["first_step"], state["steps_per_epoch"]
        self._position = Position(state["epoch"], [Mark(**mark) for mark in state["marks"]], state["next_reader"])
        if tuple(state["layout"]) != self._layout() and self._position.marks:
            self._position = Position(state["epoch"])
            self._remark(
                "train_data() shards itself, and its position does not carry over to other numbers of ranks or "
                "workers. This epoch starts over, so its first samples are seen twice."
            )

    def close(self) -> None:
        self._loader.close()

    def _layout(self) -> tuple[int, int]:
        """The numbers of ranks and readers that a position belongs to."""
        return (self._world.size, max(1, self._reading.workers)) if self._reading.is_sharded else (1, 1)

    def _open(self) -> None:
        train, world, epoch = self._train, self._world, self._position.epoch
        size = len(share(train.batch_size, world.rank, world.size)) if self._reading.is_sharded else train.batch_size
        make = partial(self._collate, Batches(self._stream, self._job, mix(train.seed, epoch)))
        one_pass = Pass(self._stream, self._reading, train.seed, world.rank, size, make)
        self._chunks = self._loader.enter_context(one_pass.chunks(self._position, world.device))
        self._look_ahead()
        if not any(self._passes):
            raise UserError(
                f"train_data() has no batch left to give in epoch {epoch + 1}. It must start over each time that it "
                "is iterated, and have at least train.batch_size items."
            )

    def _collate(self, batches: Batches, number: int, items: list[Any]) -> list[MicroBatch] | None:
        """A chunk is a step's global batch, or for a sharded stream this rank's share of that."""
        train, world, first = self._train, self._world, 0
        if self._reading.is_sharded:
            own_share = share(train.batch_size, world.rank, world.size)
            own = [Piece(each) for each in pieces(own_share[: len(items)], train.micro_batch_size)]
            first = own_share.start
        elif len(items) == train.batch_size or not train.drop_last:
            own = pieces_of_step(len(items), train, world.rank, world.size)
        else:
            return None
        made = []
        for piece in own:
            start, stop = piece.samples.start, piece.samples.stop
            batch = batches.collate(items[start - first : stop - first], number * train.batch_size + start)
            made.append(MicroBatch(batch, *piece, is_last=piece is own[-1]))
        return made

    def _look_ahead(self) -> None:
        assert self._chunks is not None
        self._next = next(self._chunks, None)
        passes = len(self._next.made) if self._next else 0
        self._passes = self._world.gather(passes) if self._found.shards_by_rank else [passes]  # of each rank
        if self._next and self._next.has_drifted:
            self._remark("train_data() gives other items than before the stop, so this resume is not exact.")

    def _with_fillers(self, own: list[MicroBatch]) -> list[MicroBatch]:
        """A rank that has run out goes through the step with another's batch, which has no weight there."""
        needed = max(self._passes) if self._train.parallel == "fsdp" else 1
        if min(self._passes) >= needed:
            return own
        lender = self._passes.index(max(self._passes))
        lent: Any = object_from(lender, moved(own[0], "cpu") if self._world.rank == lender else None)
        filled = own + [moved(lent, self._world.device)._replace(is_filler=True)] * (needed - len(own))
        return [each._replace(is_last=number == len(filled)) for number, each in enumerate(filled, 1)]

    def _move_past(self, chunk: Chunk) -> None:
        position, readers = self._position, max(1, self._reading.workers)
        position.marks = position.marks or [Mark()] * readers
        position.marks[chunk.reader], position.next_reader = chunk.mark, (chunk.reader + 1) % readers

    def _end_epoch(self, step: int) -> None:
        self._loader.close()
        self._chunks = None
        self._steps_per_epoch, self._first_step = step - self._first_step, step
        self._position = Position(self._position.epoch + 1)
        if self._reading.uses_state and not self._reading.workers and not hasattr(self._stream, "set_epoch"):
            # This very object goes on into the next epoch, and may count its epochs itself.
            self._position.marks = [Mark(state=copy.deepcopy(self._stream.state_dict()))]

    def _say_how_it_is_read(self) -> None:
        found, readers = self._found, max(1, self._reading.workers)
        if self._reading.is_sharded:
            log.info("train_data() shards itself: each of this rank's %d readers gets other items.", readers)
        else:
            log.info("train_data() is taken in order: each rank reads all of it, with one reader, and keeps its share.")
        if not found.repeats:
            self._remark(
                "train_data() gives other items each time that it is read, so no resume can be exact. Seed it."
            )
        elif found.state_is_inexact:
            self._remark(
                "load_state_dict() does not bring train_data() back to the same items, as after a shuffle buffer. "
                "A resume skips through the epoch instead."
            )


def _length_of(stream: Any) -> int | None:
    with suppress(TypeError, NotImplementedError):  # many wrappers have a __len__ that may refuse
        return len(stream) if isinstance(stream, Sized) else None
    return None
