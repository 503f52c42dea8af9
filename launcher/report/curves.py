"""A run's metrics as curves of a few hundred points, however long it is."""

import itertools
from collections import defaultdict

import numpy as np

from launcher.runs.directory import Run
from launcher.runs.files import Record
from launcher.runs.metrics import finite, read_metrics

_LINES_AT_A_TIME = 5000


class Curve:
    """Each point is the mean over a stretch of steps. The stretches double in width whenever there are too many."""

    def __init__(self, most_points: int) -> None:
        self._most_points, self._width = most_points, 1
        self._steps: np.ndarray = np.empty(0)  # the last of each stretch
        self._totals: np.ndarray = np.empty(0)
        self._counts: np.ndarray = np.empty(0)
        self._last: float | None = None

    def add(self, steps: np.ndarray, values: np.ndarray) -> None:
        self._last = finite(float(values[-1]))
        known = np.isfinite(values)
        steps = np.concatenate([self._steps, steps])
        while len(np.unique(steps // self._width)) > self._most_points:
            self._width *= 2
        _, stretch = np.unique(steps // self._width, return_inverse=True)
        self._totals = np.bincount(stretch, np.concatenate([self._totals, np.where(known, values, 0)]))
        self._counts = np.bincount(stretch, np.concatenate([self._counts, known]))
        self._steps = np.full(len(self._counts), -np.inf)
        np.maximum.at(self._steps, stretch, steps)

    def as_dict(self) -> Record:
        """The curve for the page's script. A stretch with no finite value has None."""
        with np.errstate(invalid="ignore"):
            means = self._totals / self._counts
        return {
            "steps": [int(step) if step.is_integer() else step for step in self._steps.tolist()],
            "values": [finite(float(f"{mean:.6g}")) for mean in means.tolist()],
            "means": bool((self._counts > 1).any()),
            "last": self._last,
        }


def read_curves(run: Run, most_points: int) -> dict[str, Curve]:
    curves: defaultdict[str, Curve] = defaultdict(lambda: Curve(most_points))
    records = read_metrics(run)
    while chunk := list(itertools.islice(records, _LINES_AT_A_TIME)):
        points: defaultdict[str, list[float | None]] = defaultdict(list)
        for record in chunk:
            step = record.pop("step")
            for name, value in record.items():
                if value is None or type(value) in (float, int):
                    points[name] += (step, value)
        for name, pairs in points.items():
            curves[name].add(*np.array(pairs, float).reshape(-1, 2).T)
    return dict(curves)
