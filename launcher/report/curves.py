"""A run's metrics as curves of a few hundred points, however long it is."""

import itertools
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from launcher.runs.files import Record
from launcher.runs.metrics import Values, finite

_LINES_AT_A_TIME = 5000


class Curve:
    """Each point is the mean over a stretch of steps. The stretches double in width whenever there are too many."""

    def __init__(self, most_points: int) -> None:
        self._most_points, self._width = most_points, 1
        self._steps: np.ndarray = np.empty(0)  # the last of each stretch
        self._means: np.ndarray = np.empty(0)  # of the finite values
        self._counts: np.ndarray = np.empty(0)
        self._gaps: np.ndarray = np.empty(0)  # how many values were not finite
        self._first_gap = np.inf
        self._last = (-np.inf, np.nan)

    def add(self, steps: np.ndarray, values: np.ndarray) -> None:
        """In any order."""
        known = np.isfinite(values)
        self._last = max(self._last, (steps.max(), values[steps.argmax()]))
        self._first_gap = steps[~known].min(initial=self._first_gap)
        steps, counts = np.concatenate([self._steps, steps]), np.concatenate([self._counts, known])
        while len(np.unique(steps // self._width)) > self._most_points:
            self._width *= 2
        _, stretch = np.unique(steps // self._width, return_inverse=True)
        self._counts = np.bincount(stretch, counts)
        shares = counts / np.maximum(self._counts, 1)[stretch]  # a sum of the values might overflow
        self._means = np.bincount(stretch, shares * np.concatenate([self._means, np.where(known, values, 0)]))
        self._gaps = np.bincount(stretch, np.concatenate([self._gaps, ~known]))
        self._steps = np.full(len(self._counts), -np.inf)
        np.maximum.at(self._steps, stretch, steps)

    def as_dict(self) -> Record:
        """The curve for the page's script. A stretch with no finite value has None."""
        means = np.where(self._counts > 0, self._means, np.nan)
        return {
            "steps": list(map(_plain, self._steps.tolist())),
            "values": [finite(float(f"{mean:.6g}")) for mean in means.tolist()],
            "means": bool((self._counts + self._gaps > 1).any()),
            "last": finite(float(self._last[1])),
            "gaps": {int(index): int(self._gaps[index]) for index in self._gaps.nonzero()[0]},
            "first_gap": _plain(float(self._first_gap)) if self._gaps.any() else None,
        }


def as_curves(lines: Iterable[tuple[float, Values]], most_points: int) -> dict[str, Curve]:
    curves: defaultdict[str, Curve] = defaultdict(lambda: Curve(most_points))
    lines = iter(lines)
    while chunk := list(itertools.islice(lines, _LINES_AT_A_TIME)):
        points: defaultdict[str, list[float | None]] = defaultdict(list)
        for step, values in chunk:
            for name, value in values.items():
                points[name] += (step, value)
        for name, pairs in points.items():
            curves[name].add(*np.array(pairs, float).reshape(-1, 2).T)
    return dict(curves)


def colour(index: int) -> str:
    """Steps of the golden angle keep neighbours in the table far apart in hue."""
    return f"hsl({(213 + 137.5 * index) % 360:.0f} 62% calc({(46, 34, 56)[index % 3]}% + var(--lighter)))"


def _plain(step: float) -> float:
    return int(step) if step.is_integer() else step
