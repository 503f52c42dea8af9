"""Finds out how a stream must be read, from its first items on every rank and in two workers.

It is read in forked processes only, so the rank's own copy stays untouched.
"""

from typing import Any, NamedTuple

import torch

from launcher.core.digest import digest
from launcher.core.world import World
from launcher.errors import UserError
from launcher.job.data.stream_reading import Chunk, Pass, Position, Reading
from launcher.job.job import Job
from launcher.job.objects.attributes import generators_in, holders_in, state_of

_ITEMS = 8  # in each chunk that is compared


class Findings(NamedTuple):
    reading: Reading
    shards_by_rank: bool
    repeats: bool  # it gives the same items each time that it is read from the start
    state_is_inexact: bool


def probe(stream: Any, source: str, workers: int, seed: int, world: World) -> Findings:
    """All ranks call it, and come to the same reading."""
    generators = generators_in(holders_in(stream, skip=Job)).values()
    reseeds = len(set(world.gather(digest([state_of(generator) for generator in generators])))) > 1
    has_state = hasattr(stream, "state_dict") and hasattr(stream, "load_state_dict")

    def read(readers: int, chunks: int, position: Position | None = None) -> list[Chunk]:
        reading = Reading(readers, uses_state=has_state, reseeds=reseeds)
        one_pass = Pass(stream, reading, seed, 0, _ITEMS, lambda number, items: digest(items))
        with one_pass.chunks(position or Position(), torch.device("cpu")) as results:
            return [chunk for _, chunk in zip(range(chunks), results, strict=False)]

    first, again = read(1, 2), read(1, 2)
    starts = world.gather(_digests(first))
    if not any(starts):
        raise UserError(f"{source} gives no items. Check its files.")
    repeats = all(world.gather(_digests(first) == _digests(again)))
    shards_by_rank = _shards_by_rank(stream, source, starts, repeats)

    shards_by_worker = False
    if workers > 1 and (shards_by_rank or world.size == 1):
        pair = _digests(read(2, 2))
        seems_to = len(pair) < 2 or pair[0] != pair[1]
        shards_by_worker = all(world.gather(seems_to if repeats else getattr(stream, "is_sharded", False)))

    state_is_exact = has_state
    if has_state and repeats and len(first) == 2:
        state_is_exact = _digests(read(1, 1, Position(marks=[first[0].mark]))) == _digests(first[1:])
    uses_state = all(world.gather(state_is_exact))

    readers = workers if shards_by_worker else min(workers, 1)
    reading = Reading(readers, shards_by_rank or shards_by_worker, uses_state, reseeds)
    return Findings(reading, shards_by_rank, repeats, has_state and not uses_state)


def _shards_by_rank(stream: Any, source: str, starts: list[list[str]], repeats: bool) -> bool:
    if len(starts) == 1:
        return False
    differs = any(start != starts[0] for start in starts)
    declared = getattr(stream, "is_sharded", None)
    if declared is not None and declared != differs:
        raise UserError(
            f"{source} has is_sharded={declared}, but gives {'other' if differs else 'the same'} items on each rank. "
            "Have each rank read a part of its own, or have all read the whole in one seeded order."
        )
    if declared is None and not repeats:
        raise UserError(
            f"{source} gives other items each time that it is read, so it cannot be told whether the ranks share them "
            "out. Seed its shuffling. Or, if each rank and worker reads a part of its own, set is_sharded = True on it."
        )
    return differs


def _digests(chunks: list[Chunk]) -> list[str]:
    return [chunk.made for chunk in chunks]
