"""`launcher.Session`."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

from launcher.core.script.loops import EpochLoop, StepLoop, numbers
from launcher.core.script.means import Means
from launcher.core.script.objects import Objects
from launcher.core.script.rank import ScriptRank
from launcher.core.script.state import SessionState
from launcher.errors import UserError

Item = TypeVar("Item")


class Session:
    """Saves and restores the given objects around a training loop of your own. Make it on every rank.

        session = launcher.Session(model=model, optimizer=optimizer)
        for step in session.steps(10_000):
            ...
            session.log(loss=loss)

    On a signal the loop saves and raises `SystemExit(75)`. Outside a run, it only counts.
    """

    def __init__(self, **objects: Any) -> None:
        self._rank = ScriptRank.join("a Session")
        checked = Objects(objects)
        self._state = SessionState(self._rank, checked) if self._rank else None
        self._steps_outside_a_run = 0
        self._has_loop = self._awaits_batches = False
        self._epochs: EpochLoop | None = None

    @property
    def step(self) -> int:
        """The number of finished steps, over all attempts."""
        return self._rank.step if self._rank else self._steps_outside_a_run

    def steps(self, total: int | None = None) -> Iterator[int]:
        """Like `range(total)`, from where the last attempt stopped. With no `total`, it has no end."""
        self._claim_loop()
        return StepLoop(self._state).steps(total) if self._state else self._counting(numbers(0, total))

    def epochs(self, total: int | None = None) -> Iterator[int]:
        """Like `range(total)`, from the epoch that the last attempt stopped in. Each must loop over `batches`."""
        self._claim_loop()
        self._epochs = EpochLoop(self._state, total) if self._state else None
        return self._with_batches(self._epochs.epochs() if self._epochs else numbers(0, total))

    def batches(self, loader: Iterable[Item]) -> Iterator[Item]:
        """This epoch's batches, from where the last attempt stopped. Each is a step."""
        if not self._awaits_batches:
            raise UserError(
                "session.batches() belongs inside `for epoch in session.epochs(N)`, once in each epoch. "
                "Loop over any other loader directly."
            )
        self._awaits_batches = False
        return self._epochs.batches(loader) if self._epochs else self._counting(loader)

    def log(self, values: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        """Adds numbers to the curves. A line holds each name's mean over the calls and ranks since the last line."""
        values = {**values, **more} if values else more
        if self._rank:
            self._rank.log(values)
        else:
            Means().add(values)  # to refuse what a run would refuse

    def _claim_loop(self) -> None:
        if self._has_loop:
            raise UserError(
                "A Session has one loop, and this one has had it. For epochs, nest session.batches(loader) in "
                "session.epochs(N). For phases, branch on the step."
            )
        self._has_loop = True

    def _counting(self, items: Iterable[Item]) -> Iterator[Item]:
        for item in items:
            yield item
            self._steps_outside_a_run += 1

    def _with_batches(self, epochs: Iterable[int]) -> Iterator[int]:
        for epoch in epochs:
            self._awaits_batches = True
            yield epoch
            if self._awaits_batches:
                raise UserError(
                    f"Epoch {epoch} did not loop over session.batches(loader), so nothing could be saved. "
                    "To save only between epochs, loop over session.steps(EPOCHS) instead."
                )
