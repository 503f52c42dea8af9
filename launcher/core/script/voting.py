"""How a script's ranks agree to save or stop, and notice when one has left the loop without the others."""

from contextlib import suppress
from typing import NamedTuple

import torch.distributed as dist

from launcher.core.failures import RanksApart
from launcher.core.script.peers import Peers


class ScriptVote(NamedTuple):
    """What one rank asks for, or what all have agreed on."""

    place: str  # where the rank is in its loop
    stop: bool = False
    save: bool = False
    write: bool = False  # whether to write the lines of metrics that are waiting
    is_accumulating: bool = False
    has_result: bool = False  # whether it has logged the value of checkpoint.best since the last vote
    stride: int = 1  # the steps until the next vote


class Voting:
    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._has_announced = False

    def agree(self, own: ScriptVote) -> ScriptVote:
        """Waits for all ranks. A flag is set if any of them has set it, and the stride is the shortest."""
        if self._peers.size == 1:
            return own
        votes = self._peers.gather(own)
        _check_places(votes)
        return ScriptVote(
            own.place,
            stop=any(vote.stop for vote in votes),
            save=any(vote.save for vote in votes),
            write=any(vote.write for vote in votes),
            is_accumulating=any(vote.is_accumulating for vote in votes),
            has_result=any(vote.has_result for vote in votes),
            stride=min(vote.stride for vote in votes),
        )

    def announce(self, place: str, step: int) -> None:
        """Says where this rank will wait next, so that one which expects it elsewhere does not wait for ever."""
        if not self._has_announced:
            self._has_announced = True
            with suppress(dist.DistError):  # rank 0 has gone, which the next wait would report
                self._peers.announce(ScriptVote(f"{place}, after step {step}"))

    def meet_at(self, place: str, step: int) -> None:
        """Waits until all ranks have announced a place. Raises `RanksApart` unless it is the same one."""
        self.announce(place, step)
        self._has_announced = False
        _check_places(self._peers.collect())


def _check_places(votes: list[ScriptVote]) -> None:
    for rank, vote in enumerate(votes):
        if vote.place != votes[0].place:
            raise RanksApart(
                f"Rank 0 is {votes[0].place}, but rank {rank} is {vote.place}. "
                "All ranks must take the same steps, and leave a loop together."
            )
