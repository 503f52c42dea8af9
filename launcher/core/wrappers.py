"""What a script has put around a Session's items, such as `enumerate`, and would count from nothing at a resume."""

import ctypes
import gc
import inspect
import itertools
import sys
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

from launcher.core.iterators import inner_iterators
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

    def first_numbers(self) -> list[int]:
        return [_next_number(each) for each in self._all if type(each) is enumerate]

    def zipped(self) -> Mapping[str, Iterator[Any]]:
        """What a `zip` reads after the loop's own item."""
        after = (each for row in self._rows() for each in row[self._place_in(row) + 1 :])
        return {f"zip.{index}": each for index, each in enumerate(after, 1)}

    def count_on(self, first_numbers: list[int], done: int, what: str, follows_zips: bool = False) -> None:
        """After a resume that has passed over `done` items."""
        beside = [each for row in self._rows() for each in row[: self._place_in(row) if follows_zips else None]]
        limits = [each for each in self._all if type(each) is itertools.islice]
        if done and (limits or any(type(each) in _COUNTING for each in beside)):
            fix = "Put it inside" if what == "batches" else "Do without it"
            raise UserError(
                f"{'islice' if limits else 'zip'} around session.{what}() would count from the start again. "
                f"{fix}, and resume with --new-code."
            )
        for numbered, first in zip(
            (each for each in self._all if type(each) is enumerate), first_numbers, strict=False
        ):
            # It has no other way to be set, and is waiting for its item, so it cannot be wound on.
            ctypes.c_ssize_t.from_address(id(numbered) + object.__basicsize__).value = first + done
            assert _next_number(numbered) == first + done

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


def _next_number(numbered: Any) -> int:
    return numbered.__reduce__()[1][1]


def _passes_items_on(frame: FrameType) -> bool:
    is_ours = str(frame.f_globals.get("__name__")).startswith("launcher.")
    return is_ours or bool(frame.f_code.co_flags & inspect.CO_GENERATOR) or frame.f_code.co_name == "__next__"
