"""The one list of what a Session's checkpoint holds, and how it comes back."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from launcher.core.script.ddp_buckets import DdpBuckets
from launcher.core.script.objects import Objects, differences_from_first, with_differences
from launcher.core.script.random_state import get_random_state
from launcher.core.script.rank import ScriptRank, State
from launcher.errors import UserError


class SessionState:
    """Collects a Session's state for a checkpoint. Making it restores the objects from the newest one."""

    def __init__(self, rank: ScriptRank, objects: Objects) -> None:
        self.rank, self.objects, self.buckets = rank, objects, DdpBuckets(objects.given)
        self.saved_loop: dict[str, Any] | None = None  # None for a run that has never saved
        self.saved_random: dict[str, Any] | None = None  # these two are None on another number of ranks too
        self.saved_epoch: dict[str, Any] | None = None
        if saved := rank.load():
            if own := rank.own_part(saved):
                self.saved_random, self.saved_epoch = own["random"], own["epoch"]
            else:
                self._check_other_ranks(saved)
            self.saved_loop = saved["loop"]
            self._restore(saved)
            self.buckets.rehearse(saved["buckets"])

    def restore_again(self) -> None:
        """Restores the objects once more, to undo what the script has repeated on them above its loop."""
        if self.saved_loop:
            self._restore(saved := self.rank.load_again())
            self.objects.restore_modes(saved["modes"])

    def collect(
        self, loop: dict[str, Any], generators: Mapping[str, Any], epoch: dict[str, Any] | None = None
    ) -> State:
        states = self.objects.states()
        shared = {"objects": states, "modes": self.objects.modes(), "loop": loop, "buckets": self.buckets.orders}
        own = {
            "objects": differences_from_first(states, self.rank.peers),
            "epoch": epoch,
            "random": get_random_state(generators),
        }
        return State(shared, own)

    def _restore(self, saved: Mapping[str, Any]) -> None:
        own = self.rank.own_part(saved)
        self.objects.restore(with_differences(saved["objects"], own["objects"] if own else {}), self.rank.checkpoint)

    def _check_other_ranks(self, saved: Mapping[str, Any]) -> None:
        """Checks a resume on another number of ranks. All get rank 0's objects, which a loader or shard cannot use."""
        before, now, objects = len(saved["ranks"]), self.rank.peers.size, self.objects
        differing = {name for part in saved["ranks"] for name in part["objects"]}
        if bound := sorted({*objects.loaders, *(differing & objects.optimizers.keys())}):
            raise UserError(
                f"{self.rank.checkpoint} holds {' and '.join(bound)} for each of {before} ranks, which cannot be "
                f"shared among {now}. Resume on {before} ranks."
            )
        lost = sorted(name for name in differing if not isinstance(objects.stateful.get(name), nn.Module))
        self.rank.progress.remark(
            f"The run went from {before} to {now} ranks, so its random state was not restored."
            + (f" All ranks got rank 0's {' and '.join(lost)}." if lost else "")
        )
