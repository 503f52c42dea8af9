"""What a script has built around a loader may count its batches, and would start from nothing at a resume."""

import gc
import itertools
from collections import deque
from collections.abc import Iterator
from typing import Any

from launcher.data.place import Batches
from launcher.errors import UserError

_REFUSED: dict[type, str] = {
    itertools.cycle: "Loop with `while True: yield from loader`, which also shuffles each pass anew.",
    itertools.islice: "Take it out: no finished batch needs skipping, and `session.steps(n)` sets the end.",
}


class Appetite:
    """How many batches the steps take from each loader: in all, and at most in one."""

    def __init__(self) -> None:
        self.state: dict[str, tuple[int, int]] = {}  # it is replaced, and never changed

    def note(self, name: str, taken: int) -> None:
        total, most = self.state.get(name, (0, 0))
        self.state = self.state | {name: (total + taken, max(most, taken))}

    def refuse_skipping(self, name: str, taken: int, position: int) -> None:
        """For a resume's first step, in a pass that has gone on from `position`."""
        total, most = self.state.get(name, (0, 0))
        if taken > most and any(0 < skipped < taken <= skipped + most for skipped in (position, total)):
            raise UserError(
                f"The first step after the resume took {taken} batches from {name}, where no other took more than "
                f"{most}. The loader goes on from its place, so skip none yourself, and resume with --new-code."
            )


def mind_wrappers(batches: Batches, passed: int) -> None:
    """Of a pass that has `passed` over so many batches. They are there once the script asks for its next."""
    items = batches.items

    def before_the_first() -> Iterator[Any]:
        for each in (each for each in gc.get_referrers(batches.in_script()) if type(each) in (enumerate, *_REFUSED)):
            if type(each) in _REFUSED:
                raise UserError(
                    f"itertools.{type(each).__name__} would start anew in the middle of {batches.place.name}, which "
                    f"goes on from its place. {_REFUSED[type(each)]}"
                )
            # An `enumerate` counts an item once it has it, so it can be wound on while it waits for this one.
            batches.items, taken = itertools.repeat(None), batches.place.taken
            deque(itertools.islice(each, passed), maxlen=0)
            batches.place.taken = taken
        batches.items = items
        yield from ()

    batches.items = itertools.chain(before_the_first(), items)
