"""Where the runs of a pruned sweep leave their results for each other.

A result is the name of an empty file, so one listing reads a whole rung, and nobody writes to another's file.

Large sweeps are split into groups, so that listings do not grow with them.
"""

import math
import os
from pathlib import Path
from urllib.parse import quote

from launcher.config.schema import Prune

REDUCTION = 3  # a rung is at this multiple of the last one's step, and one in this many runs passes it
# A first rung is shared by this many runs, and each later one by the survivors of three. So no listing grows further.
GROUP_RUNS = 1000


class Rungs:
    """One run's view of them. `member` is its number in the sweep."""

    def __init__(self, sweep: Path, settings: Prune, member: int) -> None:
        # A resume may change the settings, and the earlier results then mean something else.
        self.name = f"{quote(settings.key or '', safe='')[-200:]}-from-{settings.first_step or 'auto'}"
        self.folder, self.member = sweep / "rungs" / self.name, member
        self.sign = -1 if settings.mode == "max" else 1

    def add(self, rung: int, value: float | None) -> Path:
        """Leaves the run's result, which is None if it has diverged. Returns the folder of those beside it."""
        folder = self.folder / f"{rung}-{self.member // (GROUP_RUNS * REDUCTION**rung)}"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{self.member}_{math.nan if value is None else float(value)!r}").touch()
        return folder

    def place(self, rung: int, value: float | None) -> tuple[int, int]:
        """Adds the result. Returns its place, and among how many."""
        others = _results(self.add(rung, value))
        others.pop(self.member, None)
        ahead = len(others) if value is None else sum(self.sign * each < self.sign * value for each in others.values())
        return 1 + ahead, 1 + len(others)


def is_in_best_third(place: int, among: int) -> bool:
    return place <= max(1, among // REDUCTION)


def _results(folder: Path) -> dict[int, float]:
    found = {}
    for name in os.listdir(folder):
        member, _, value = name.partition("_")
        try:
            found[int(member)] = float(value)
        except ValueError:  # a file browser's, say
            continue
    return found
