"""This rank's micro-batches for each step, from an IterableDataset. An epoch is one pass over it."""

import copy
import logging
from collections.abc import Iterator, Sized
from contextlib import ExitStack, suppress
from typing import Any

from launcher.core.rank import Rank
from launcher.errors import UserError
from launcher.job.data.batches import Batches
from launcher.job.data.feed import MicroBatch
from launcher.job.data.fingerprint import ACCEPT, Description
from launcher.job.data.loading import load_one, moved
from launcher.job.data.reads import Reads
from launcher.job.data.sampler import Piece, pieces, pieces_of_step, share
from launcher.job.data.settings import DatasetSettings
from launcher.job.data.stream_reading import Chunk, Mark, Pass, Position, find_reading, ranks_have_parted
from launcher.job.job import Job, Progress
from launcher.job.seeding import mix
from launcher.job.world import object_from

log = logging.getLogger(__name__)


class _Uncollated:
    def __init__(self, samples: list[Any], position: int) -> None:
        self.samples, self.position = samples, position


class StreamFeed:
    """It reads one chunk ahead, to know whether a step has ended its epoch.

    Workers collate, until they have done so from something of the job's that has changed. Then the rank takes over.
    """

    def __init__(self, job: Job, stream: Any, rank: Rank, settings: DatasetSettings) -> None:
        self._job, self._stream, self._train, self._world = job, stream, rank.config.train, rank.world
        self._remark, self._settings = rank.progress.remark, settings
        train = self._train
        train.check_sizes(None, self._world.size)
        if train.order not in ("shuffled", "fixed"):
            raise UserError(f"train.order={train.order} needs random access, but train_data() is a stream. Unset it.")
        self._reading = find_reading(stream, "train_data()", train.workers, train.seed, self._world)
        self._workers_collate, self._resumed_step = self._reading.workers > 0, rank.step
        self.differs_by_rank = self._reading.is_sharded
        self._length = None if self._reading.is_sharded else _length_of(stream)
        train.check_sizes(self._length, self._world.size)
        self.total_steps = train.steps if self._length is None else train.total_steps(self._length)
        self._steps_per_epoch = 0 if self._length is None else train.steps_per_epoch(self._length)
        self._position, self._first_step = Position(), 0  # of the present epoch
        self._loader = ExitStack()
        self._chunks: Iterator[Chunk] | None = None
        self._next: Chunk | None = None
        self._passes: tuple[int, ...] = ()  # of each rank, in the next step
        self._say_how_it_is_read()

    def micro_batches(self, step: int) -> Iterator[MicroBatch]:
        self._settings.start_step(self.is_between_epochs(step))
        is_outdated = self._workers_collate and self._settings.are_workers_outdated(only_the_job=True)
        if self._chunks is None:
            self._begin_epoch()
        elif is_outdated and self._next:
            self._workers_collate = False
            self._next = next(self._open(), None)
        while self._next and (reads := self._next.made[1]):
            self._settings.add_reads(reads)
            self._next = next(self._open(), None)
        chunk = self._next
        yield from self._with_fillers([*map(self._collated, chunk.made[0])] if chunk else [])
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
        """Its items are compared where a resume reads them again."""
        return {"samples": 0, "digest": "", "repeats": False}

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
        if (layout := tuple(state["layout"])) == self._layout():
            return
        if self._resumed_step != self._first_step and not self._train.accept_changed_data:
            raise UserError(
                f"train_data() shards itself, so inside an epoch it can go on only as it was read: by {layout[0]} "
                f"ranks with {layout[1]} readers each. Resume with the earlier ranks and train.workers. Or start the "
                "epoch over, and see its first samples twice, with train.accept_changed_data=true."
            )
        self._position = Position(state["epoch"])

    def close(self) -> None:
        self._loader.close()

    def _layout(self) -> tuple[int, int]:
        """The numbers of ranks and readers that a position belongs to."""
        return (self._world.size, max(1, self._reading.workers)) if self._reading.is_sharded else (1, 1)

    def _open(self) -> Iterator[Chunk]:
        train, world = self._train, self._world
        self._loader.close()
        size = len(share(train.batch_size, world.rank, world.size)) if self._reading.is_sharded else train.batch_size
        self._batches = Batches(self._stream, self._job, mix(train.seed, self._position.epoch))
        self._settings.reads.before_fork()
        one_pass = Pass(self._stream, self._reading, train.seed, world.rank, size, self._make, self._refuse_drift)
        chunks = one_pass.chunks(self._position, world.device)
        with self._settings.loading():
            self._chunks = self._settings.loaded(self._loader.enter_context(chunks))
        return self._chunks

    def _refuse_drift(self) -> None:
        if not self._train.accept_changed_data:
            raise UserError(
                "train_data() gives other items than it did up to this step, so the run cannot go on where it was. "
                f"Undo the change to the data, and seed all that the stream draws from. {ACCEPT}"
            )

    def _begin_epoch(self) -> None:
        epoch = self._position.epoch
        self._open()
        self._look_ahead()
        if not any(self._passes):
            raise UserError(
                f"train_data() has no batch left to give in epoch {epoch + 1}. It must start over each time that it "
                "is iterated, and have at least train.batch_size items."
            )

    def _make(self, number: int, items: list[Any]) -> tuple[list[MicroBatch], Reads] | None:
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
        made, reads = [], Reads()
        for piece in own:
            start, stop = piece.samples.start, piece.samples.stop
            batch = _Uncollated(items[start - first : stop - first], number * train.batch_size + start)
            if self._workers_collate:
                batch, own_reads = self._settings.reads.noting(self._collate, batch)
                reads |= own_reads
            made.append(MicroBatch(batch, *piece, is_last=piece is own[-1]))
        return made, reads

    def _collate(self, batch: _Uncollated) -> Any:
        return self._batches.collate(batch.samples, batch.position)

    def _collated(self, micro_batch: MicroBatch) -> MicroBatch:
        if self._workers_collate:
            return micro_batch
        with self._settings.loading():
            return micro_batch._replace(batch=load_one(self._collate, micro_batch.batch, 0, self._world.device))

    def _look_ahead(self) -> None:
        assert self._chunks is not None
        chunk = self._next = next(self._chunks, None)
        self._passes, digests = zip(
            *self._world.gather((len(chunk.made[0]), chunk.mark.last) if chunk else (0, "")), strict=True
        )
        if not self._reading.shards_by_rank and len(set(digests)) > 1:
            raise ranks_have_parted("train_data()")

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
        self._settings.end_epoch()
        self._chunks = None
        self._steps_per_epoch, self._first_step = step - self._first_step, step
        self._position = Position(self._position.epoch + 1)
        if self._reading.uses_state and not self._reading.workers and not hasattr(self._stream, "set_epoch"):
            # This very object goes on into the next epoch, and may count its epochs itself.
            self._position.marks = [Mark(start=copy.deepcopy(self._stream.state_dict()))]

    def _say_how_it_is_read(self) -> None:
        readers = max(1, self._reading.workers)
        if self._reading.is_sharded:
            log.info("train_data() shards itself: each of this rank's %d readers gets other items.", readers)
        else:
            log.info("train_data() is taken in order: each rank reads all of it, with one reader, and keeps its share.")
        if not self._reading.repeats:
            self._remark("train_data() gives other items each time that it is read, so a resume will stop. Seed it.")


def _length_of(stream: Any) -> int | None:
    with suppress(TypeError, NotImplementedError):  # many wrappers have a __len__ that may refuse
        return len(stream) if isinstance(stream, Sized) else None
    return None
