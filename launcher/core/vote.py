"""How the ranks agree on what follows a step, and notice when one has left the loop without the others."""

import math
import time
from contextlib import suppress
from datetime import timedelta
from typing import NamedTuple

import torch.distributed as dist

from launcher.config.schema import LOG_EVERY_STEPS, Config
from launcher.core.failures import RanksApart
from launcher.core.world import World

VOTE_SECONDS = 0.5  # quicker steps share a vote, which would otherwise cost as much as they do
MAX_STEPS_PER_VOTE = 32  # in case the steps suddenly become slow


class Vote(NamedTuple):
    """What one rank asks for, or what all have agreed on. If any rank asks for something, all do it."""

    stop: bool = False
    save: bool = False
    write: bool = False  # the lines of metrics that have ended
    is_accumulating: bool = False  # gradients, which a checkpoint would lose
    has_result: bool = False  # it has logged the value of checkpoint.best since the last vote
    stride: int = 1  # the steps until the next vote


def agreement(*votes: Vote) -> Vote:
    *flags, strides = zip(*votes, strict=True)
    return Vote(*map(any, flags), min(strides))  # type: ignore[call-arg]


class Voting:
    """Through the store, for a loop whose votes cannot ride on its gradients. Each vote says where its rank is."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._has_announced = False

    def agree(self, own: Vote, step: int) -> Vote:
        if self._world.size == 1:
            return own
        self._world.announce((f"after step {step}", tuple(own)))
        return agreement(*self._collect())

    def announce(self, place: str, step: int) -> None:
        """Says where this rank will wait next, so that one which expects it elsewhere does not wait for ever."""
        if not self._has_announced:
            self._has_announced = True
            with suppress(dist.DistError):  # rank 0 has gone, which the next wait would report
                self._world.announce((f"{place}, after step {step}", ()))

    def meet_at(self, place: str, step: int, timeout: timedelta | None = None) -> None:
        """Waits until all ranks have announced a place. Raises `RanksApart` unless it is the same one."""
        self.announce(place, step)
        self._has_announced = False
        self._collect(timeout)

    def _collect(self, timeout: timedelta | None = None) -> list[Vote]:
        places, votes = zip(*self._world.collect(timeout), strict=True)
        for rank, place in enumerate(places):
            if place != places[0]:
                raise RanksApart(
                    f"Rank 0 is {places[0]}, but rank {rank} is {place}. "
                    "All ranks must take the same steps, and leave a loop together."
                )
        return [Vote(*vote) for vote in votes]


class Schedule:
    """The next steps at which something is due. A loop may skip steps, so it is due at the first at or past them."""

    def __init__(self, config: Config, step: int) -> None:
        log = config.log
        self._log_every = log.every_steps or (None if log.every_epochs else LOG_EVERY_STEPS)
        self._save_every = config.checkpoint.every_steps
        self._stride = 1
        self.plan(step, 1)

    def plan(self, step: int, stride: int) -> None:
        """Sets those steps after the vote at `step`. `stride` is the agreed number of steps until the next vote."""
        self._step, self._time, self._stride = step, time.perf_counter(), stride
        self.next_line = _next_multiple(step, self._log_every)
        self.next_save = _next_multiple(step, self._save_every)
        self.next_vote = min(step + stride, self.next_line, self.next_save)

    def proposed_stride(self, step: int) -> int:
        steps_per_second = (step - self._step) / (time.perf_counter() - self._time)
        return max(1, min(int(steps_per_second * VOTE_SECONDS), 4 * self._stride, MAX_STEPS_PER_VOTE))


def _next_multiple(step: int, every: int | None) -> float:
    return (step // every + 1) * every if every else math.inf
