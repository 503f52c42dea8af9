"""What it takes to read an iterator a second time, and to know that it gives what it gave."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any

from torch import Tensor

from launcher.core.digest import quick_digest
from launcher.core.nested import INSIDE, walk
from launcher.core.random_state import pack_global, unpack_global

MAX_AHEAD = 2  # batches that a library fetches before the loop has come to them


class OtherItems(Exception):
    """A second reading differs from the first. The message says where."""


class Trail:
    """Of the first item and the latest ones: a digest, and the global random state that each has drawn from.

    The loop draws between two items, and a second reading has no loop. So those items get their state back.
    """

    def __init__(self, noun: str, latest: int, saved: Mapping[str, Any] | None = None, is_checked: bool = True) -> None:
        """With no `latest`, only the first item is noted."""
        self.count = 0
        self.state = saved or {"draws": {}, "digests": {}}  # it is replaced, and never changed
        self._noun, self._latest, self._is_checked = noun, latest, is_checked

    def take(self, items: Iterator[Any]) -> Any:
        item = next(items) if self.count and not self._latest else self._take_and_note(items)
        self.count += 1
        return item

    def skip_to(self, count: int, items: Iterator[Any], tick: Callable[[], object], stride: int = 1) -> None:
        """Calls `tick` after each `stride` items, to show that nothing hangs."""
        noted = {*self.state["draws"], *self.state["digests"]}
        while self.count < count:
            before = self.count
            if before in noted:
                next(map(self.take, [items]), None)
            else:
                end = min(count, before + stride, *(each for each in noted if each > before))
                last = deque(enumerate(islice(items, end - before), before + 1), maxlen=1)
                self.count = last[0][0] if last else before
            if self.count == before:
                raise OtherItems(f"it had come to {self._noun} {count}, but now ends after {before}")
            tick()

    def _take_and_note(self, items: Iterator[Any]) -> Any:
        draws, digests = self.state["draws"], self.state["digests"]
        if self.count in draws:
            unpack_global(draws[self.count])
        before = pack_global()
        item = next(items)
        if pack_global() != before:
            draws = self._with(draws, before)
        if self._is_checked:
            digest = quick_digest(walk(item, _without_gpus))
            if digests.get(self.count, digest) != digest:
                raise OtherItems(f"its {self._noun} {self.count + 1} is not what it was")
            digests = self._with(digests, digest)
        self.state = {"draws": draws, "digests": digests}
        return item

    def _with(self, notes: dict[int, Any], note: Any) -> dict[int, Any]:
        if self.count in notes:
            return notes
        first, *later = sorted([*notes.items(), (self.count, note)], key=lambda each: each[0])
        return dict([first, *later[-self._latest :]])


def _without_gpus(value: Any, key: object) -> Any:
    """Reading a GPU's values would make the host wait in each step."""
    return tuple(value.shape) if isinstance(value, Tensor) and value.device.type != "cpu" else INSIDE
