"""What a script has put around a Session's items, such as `enumerate`, and would count from nothing at a resume."""

import ctypes
import gc
import inspect
import itertools
import operator
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import FrameType
from typing import Any

from launcher.core.iterators import inner_iterators
from launcher.core.owners import by_class, is_launchers
from launcher.errors import UserError

_COUNTING: tuple[type, ...] = (type(iter(range(0))), type(iter([])), type(iter(())), itertools.count)


def collections_so_far() -> list[int]:
    """Of the garbage collector's older generations."""
    return [each["collections"] for each in gc.get_stats()[1:]]


class Wrappers:
    """Those that wait for the item which the caller is about to give. It must not outlive that call."""

    def __init__(self, collections_before: list[int] | None = None) -> None:
        """If they were made after `collections_before` and there has been none since, they are quick to find."""
        self._frames: list[FrameType] = []
        frame: Any = sys._getframe()
        while (frame := frame.f_back) and _passes_items_on(frame):
            self._frames.append(frame)
        are_young = collections_before == collections_so_far()
        objects = [*gc.get_objects(0), *gc.get_objects(1)] if are_young else gc.get_objects()
        self._all: list[Any] = [
            each for each in objects if type(each) in (enumerate, zip, itertools.islice) and self._waits(each)
        ]

    def counts(self) -> dict[str, Any]:
        """Of those that count, by which a resume can tell whether the script has started them further on."""
        return {name: _count_of(each) for name, each in self._counters().items()}

    def zipped(self) -> Mapping[str, Iterator[Any]]:
        """What a `zip` reads after the loop's own item."""
        after = (each for row in self._rows() for each in row[self._place_in(row) + 1 :])
        return {f"zip.{index}": each for index, each in enumerate(after, 1)}

    def count_on(self, first_counts: Mapping[str, Any], done: int, what: str) -> None:
        """After a resume that has passed over `done` items. Only a number of a batch is sure to mean just that."""
        for key, each in self._counters().items():
            first = first_counts.get(key, 0)  # it may be new in the code
            if _count_of(each) != first or (what == "steps" and each in self.zipped().values()):
                continue
            if type(each) is not enumerate or what != "batches":
                name = type(each).__name__ if type(each) in (enumerate, itertools.islice) else "zip"
                fix = "Use enumerate and break" if what == "batches" else "Start it where the loop starts"
                raise UserError(
                    f"{name} around session.{what}() would count from the start again. "
                    f"{fix}, and resume with --new-code."
                )
            # It has no other way to be set, and is waiting for its item, so it cannot be wound on.
            ctypes.c_ssize_t.from_address(id(each) + object.__basicsize__).value = first + done
            assert _count_of(each) == first + done

    def _counters(self) -> dict[str, Any]:
        own = [each for each in self._all if type(each) is not zip and _count_of(each) is not None]
        beside = [each for row in self._rows() for each in row if type(each) in _COUNTING]
        return by_class([*own, *beside])

    def _waits(self, iterator: Any) -> bool:
        if inspect.isgenerator(iterator):
            return iterator.gi_running and iterator.gi_frame in self._frames
        if type(iterator).__module__ in ("builtins", "itertools"):
            return any(map(self._waits, inner_iterators(iterator)))
        return any(each.f_code.co_name == "__next__" and each.f_locals.get("self") is iterator for each in self._frames)

    def _rows(self) -> list[list[Any]]:
        return [inner_iterators(each) for each in self._all if type(each) is zip]

    def _place_in(self, row: list[Any]) -> int:
        return [*map(self._waits, row)].index(True)


def _count_of(counter: Any) -> Any:
    """None for an `islice` that sets no limit."""
    if type(counter) is enumerate:
        return counter.__reduce__()[1][1]
    if type(counter) is itertools.islice:
        with suppress(TypeError):  # newer Pythons do not tell
            return counter.__reduce__()[1][2]
    return repr(counter) if type(counter) is itertools.count else operator.length_hint(counter)


def _passes_items_on(frame: FrameType) -> bool:
    return (
        is_launchers(frame) or bool(frame.f_code.co_flags & inspect.CO_GENERATOR) or frame.f_code.co_name == "__next__"
    )
