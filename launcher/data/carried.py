"""Notices a variable that a script's generator carries from one batch of a loader to the next.

A resume starts such a generator from its top and passes over the finished batches, so the variable would start afresh.
"""

import inspect
from collections.abc import Iterator
from types import FrameType
from typing import Any

from launcher.core.liveness import live_variables
from launcher.core.owners import is_library_file
from launcher.core.plain_values import SCALARS
from launcher.core.watch import Look, look_inside
from launcher.errors import UserError


class Carried:
    """For one pass. What changes only between two passes, such as a count of epochs, is counted up again."""

    def __init__(self) -> None:
        self._first: dict[tuple[int, str], tuple[Any, Look | None]] | None = None

    def changed(self, caller: FrameType) -> set[str]:
        """Call it for each batch. Objects that the generator was given are their owners' to save."""
        now = {(depth, name): each for depth, frame in enumerate(_generators(caller)) for name, *each in _live(frame)}
        if self._first is None:
            self._first = {key: (value, look_inside(value) if is_own else None) for key, (value, is_own) in now.items()}
        return {
            key[1]
            for key, (first, look) in self._first.items()
            if key in now and not (_is_same(first, now[key][0]) and (look is None or look.holds()))
        }


def refusal(names: list[str], loader: str) -> UserError:
    return UserError(
        f"A generator carries {names[0]} from one batch of {loader} to the next, and a resume starts it anew. Keep "
        f"that in the loop, or if it does not matter, resume with checkpoint.leave_out=[{','.join(names)}]."
    )


def _generators(frame: Any) -> list[FrameType]:
    """The script's own, between the loader and its loop. Inside a stream or `session.batches`, all is read again."""
    found = []
    while frame and (frame.f_code.co_flags & inspect.CO_GENERATOR or frame.f_code.co_name == "__next__"):
        found += [frame] if frame.f_code.co_flags & inspect.CO_GENERATOR and _is_the_scripts(frame) else []
        frame = frame.f_back
    return found if frame and _is_the_scripts(frame) else []


def _is_the_scripts(frame: FrameType) -> bool:
    return not (
        is_library_file(frame.f_code.co_filename) or frame.f_globals.get("__name__", "").startswith("launcher.")
    )


def _live(frame: FrameType) -> Iterator[tuple[str, Any, bool]]:
    code, variables = frame.f_code, frame.f_locals
    given = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    for name in live_variables(code, frame.f_lasti) & {*code.co_varnames, *code.co_cellvars} & variables.keys():
        if not isinstance(variables[name], Iterator):  # held here, the pass would never end
            yield name, variables[name], name not in given


def _is_same(first: Any, now: Any) -> bool:
    return first is now or (isinstance(first, SCALARS) and type(first) is type(now) and first == now)
