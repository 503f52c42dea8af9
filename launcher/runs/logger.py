"""`launcher.Logger`: what a tracker implements."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import numpy as np


class LoggedRun(NamedTuple):
    """What `Logger.start` is told."""

    id: str  # the same through every requeue and resume
    name: str
    path: Path
    folder: Path  # inside the run, for this logger's own files
    settings: Mapping[str, Any]  # by dotted key, as they are now
    step: int  # the first that it may be given


class Logger:
    """Shows a run somewhere else. It is given each value once, in the order of the steps, and its errors end no run.

    `__init__` takes the keys of its entry in `loggers`. It also runs at submission, so it should only check them.
    """

    def start(self, run: LoggedRun) -> int | None:
        """Opens the tracker's run of that id, or goes on with it. It is called again after any error.

        It may return the last step that the tracker holds, or -1 for none, and is then given all that came after.
        """
        return None

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        """If it raises, it is given the same values again later."""

    def picture(self, step: int, name: str, pixels: np.ndarray) -> None:
        """`pixels` is [height, width, 3] of uint8."""

    def flush(self) -> None:
        """It has been given all that there is for now."""

    def close(self, state: str) -> None:
        """`state` is `completed`, `failed`, `cancelled`, `pruned`, or `stopped` for a run that may come back."""
