"""Finds objects by their class."""

import gc
from collections.abc import Sequence
from itertools import compress
from typing import Any

_MADE_IN_PYTHON = 1 << 9  # the flag of a heap type


def instances(*kinds: type) -> list[Any]:
    """All that are alive in this process."""
    if all(kind.__flags__ & _MADE_IN_PYTHON for kind in kinds):  # then each refers to its class, which is quick to find
        return [each for each in gc.get_referrers(*_with_subclasses(kinds)) if issubclass(type(each), kinds)]
    everything = gc.get_objects()
    wanted = {id(kind) for kind in {*map(type, everything)} if issubclass(kind, kinds)}
    return [*compress(everything, map(wanted.__contains__, map(id, map(type, everything))))]


def _with_subclasses(kinds: Sequence[type]) -> set[type]:
    return {*kinds, *(each for kind in kinds for each in _with_subclasses(type.__subclasses__(kind)))}
