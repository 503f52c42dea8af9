"""A rank's batches of one validation set, which has random access or is a stream."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any, NamedTuple

from launcher.config.schema import Train
from launcher.core.world import World
from launcher.errors import UserError
from launcher.job.data.batches import Batches
from launcher.job.data.loading import loading, moved
from launcher.job.data.sampler import Request, pieces, share, size_of
from launcher.job.data.stream_reading import Chunk, Pass, Position, Reading, find_reading
from launcher.job.job import Job
from launcher.job.step.parallel import UnevenShardsGuard
from launcher.job.world import object_from


class Shard(NamedTuple):
    requests: list[Request]
    counted: int  # the requests after these only keep the rank in step with the others


def shard_of(samples: int, batch_size: int, rank: int, ranks: int, even: bool) -> Shard:
    """With `even`, all ranks get batches of the same sizes: each runs the samples left over, and rank 0 counts them."""
    divided = samples - samples % ranks if even else samples
    own = pieces(share(divided, rank, ranks), batch_size)
    left_over = pieces(range(divided, samples), batch_size)
    requests = [Request(piece.start, list(piece)) for piece in own + left_over]
    return Shard(requests, len(requests) if rank == 0 else len(own))


def sample_of(shard: Shard, batches: int) -> Shard:
    """A few of its batches. The last is among them, since it is often the odd one."""
    if len(shard.requests) <= batches:
        return shard
    requests = [*shard.requests[: batches - 1], shard.requests[-1]]
    return Shard(requests, min(shard.counted, batches - 1) + (shard.counted == len(shard.requests)))


class ValidationBatch(NamedTuple):
    batch: Any
    position: int  # of its first sample
    size: int
    counts: bool  # or it only keeps this rank in step with the others


class Setting(NamedTuple):
    job: Job
    train: Train
    world: World
    batch_size: int  # of a rank
    seed: int
    tick: Callable[[], None]  # a sign of life


def in_lockstep(batches: Iterator[ValidationBatch], world: World) -> Iterator[ValidationBatch]:
    """As many on each rank as on the one with the most: under FSDP, a forward pass is a collective."""
    latest = None
    while True:
        own = next(batches, None)
        latest = own or latest
        have_one, have_had_one = zip(*world.gather((own is not None, latest is not None)), strict=True)
        if not any(have_one):
            return
        if not all(have_had_one):
            lender = have_one.index(True)
            lent = object_from(lender, moved(own, "cpu") if world.rank == lender else None)
            latest = latest or moved(lent, world.device)
        assert latest is not None
        yield own or latest._replace(counts=False)


class IndexedSource:
    repeats = True  # the same batches each time
    digests: Sequence[str] = ()  # of the latest pass's chunks, where all ranks must have read the same

    def __init__(self, dataset: Any, name: str, setting: Setting) -> None:
        self._dataset, self._name, self._setting = dataset, name, setting
        if self._size() == 0:
            raise UserError(f"The validation set {name!r} is empty. Give it samples, or leave it out.")

    @contextmanager
    def batches(self, limit: int | None, skip: int) -> Iterator[Iterator[ValidationBatch]]:
        job, train, world, _, seed, _ = self._setting
        shard = sample_of(self._shard(world.rank), limit) if limit else self._shard(world.rank)
        shard = Shard(shard.requests[skip:], shard.counted - skip)
        workers = min(train.workers, len(shard.requests))
        with loading(Batches(self._dataset, job, seed), shard.requests, workers, world.device) as batches:
            yield (
                ValidationBatch(batch, request.position, len(request.indices), index < shard.counted)
                for index, (request, batch) in enumerate(zip(shard.requests, batches, strict=False))
            )

    def guard(self) -> UnevenShardsGuard | None:
        world = self._setting.world
        if self._setting.train.even_shards or self._size() % world.size == 0:
            return None
        first, last = self._shard(0), self._shard(world.size - 1)
        return UnevenShardsGuard(world, passes_differ=len(first.requests) != len(last.requests))

    def _size(self) -> int:
        return size_of(self._dataset, f"val_data()[{self._name!r}]")

    def _shard(self, rank: int) -> Shard:
        _, train, world, batch_size, *_ = self._setting
        return shard_of(self._size(), batch_size, rank, world.size, train.even_shards)


class StreamSource:
    """Ranks may run out at different times, since none waits for another."""

    def __init__(self, stream: Any, name: str, setting: Setting) -> None:
        self._stream, self._name, self._setting = stream, f"val_data()[{name!r}]", setting
        self._reading: Reading | None = None
        self.repeats = True

    @contextmanager
    def batches(self, limit: int | None, skip: int) -> Iterator[Iterator[ValidationBatch]]:
        job, train, world, batch_size, seed, tick = self._setting
        reading = self._reading = self._reading or self._find_reading()
        rank, ranks = (0, 1) if reading.is_sharded else (world.rank, world.size)
        batches = Batches(self._stream, job, seed)

        def collate(number: int, items: list[Any]) -> list[ValidationBatch]:
            shard, made = shard_of(len(items), batch_size, rank, ranks, train.even_shards), []
            for index, (start, indices) in enumerate(shard.requests):
                position = number * batch_size * ranks + start
                batch = batches.collate([items[each] for each in indices], position)
                made.append(ValidationBatch(batch, position, len(indices), index < shard.counted))
            return made

        def noted(chunk: Chunk) -> list[ValidationBatch]:
            if not reading.shards_by_rank:
                self.digests.append(chunk.mark.last)
            return chunk.made

        self.digests: list[str] = []
        one_pass = Pass(self._stream, reading, seed, world.rank, batch_size * ranks, collate)
        with one_pass.chunks(Position(), world.device) as chunks:
            made = chain.from_iterable(map(noted, islice(chunks, limit)))
            for _ in islice(made, skip):
                tick()
            yield made

    def guard(self) -> UnevenShardsGuard | None:
        world = self._setting.world
        return None if self._setting.train.even_shards or world.size == 1 else UnevenShardsGuard(world, True)

    def _find_reading(self) -> Reading:
        _, train, world, _, seed, _ = self._setting
        found = find_reading(self._stream, self._name, train.workers, seed, world)
        self.repeats = found.repeats
        if found.shards_by_rank and train.even_shards:
            raise UserError(f"train.even_shards: {self._name} shards itself. Have every rank read the whole of it.")
        # Always in a worker: a stream that keeps its position must not keep that of the last validation.
        return found._replace(uses_state=False, workers=max(1, found.workers))
