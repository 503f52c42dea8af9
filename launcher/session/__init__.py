"""`launcher.Session`, as a script sees it in a run and outside one."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

from launcher.core.lines import Tally
from launcher.core.objects import Objects
from launcher.core.script import ScriptRank
from launcher.errors import UserError
from launcher.session.loop import Loop, numbers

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
        self._loop = Loop(self._rank, checked) if self._rank else None
        self._steps_outside_a_run = 0
        self._has_loop = self._awaits_batches = False

    @property
    def step(self) -> int:
        """The number of finished steps, over all attempts."""
        return self._rank.step if self._rank else self._steps_outside_a_run

    def steps(self, total: int | None = None) -> Iterator[int]:
        """Like `range(total)`, from where the last attempt stopped. With no `total`, it has no end."""
        self._claim_loop()
        return self._loop.steps(total) if self._loop else self._counting(numbers(0, total))

    def epochs(self, total: int | None = None) -> Iterator[int]:
        """Like `range(total)`, from the epoch that the last attempt stopped in. Each must loop over `batches`."""
        self._claim_loop()
        return self._with_batches(self._loop.epochs(total) if self._loop else numbers(0, total))

    def batches(self, loader: Iterable[Item]) -> Iterator[Item]:
        """This epoch's batches, from where the last attempt stopped. Each is a step."""
        if not self._awaits_batches:
            raise UserError(
                "session.batches() belongs inside `for epoch in session.epochs(N)`, once in each epoch. "
                "Loop over any other loader directly."
            )
        self._awaits_batches = False
        return self._loop.batches(loader) if self._loop else self._counting(loader)

    def log(self, values: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        """Adds numbers to the curves. A line holds each name's mean over the calls and ranks since the last line."""
        are_text = not values or all(isinstance(name, str) for name in values)
        values = {**values, **more} if values else more
        if "step" in values or not are_text:
            raise UserError("'step' cannot name a logged value, since every line has it already. Use any other text.")
        if self._rank:
            self._rank.log(values)
        else:
            Tally().add(
                {name: each for name, each in values.items() if not getattr(each, "is_cuda", False)}
            )  # to refuse the same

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
