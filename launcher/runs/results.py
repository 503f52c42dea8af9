"""The result that runs are judged by, a run's best value of it, and whether the run has diverged."""

import json
import math
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from launcher.config.direction import Mode
from launcher.runs.directory import Run
from launcher.runs.files import Record
from launcher.runs.metrics import Survey, Values, finite, kept_metrics, read_metrics

# In units of a loss's first value, or of 1 if that is more.
EXPLODED, EXPLODING = 1e6, 10


class Result(NamedTuple):
    value: float | None  # None if it was not finite
    step: int | None


class Goal(NamedTuple):
    name: str
    mode: Mode

    def __str__(self) -> str:
        return f"{self.name}, {'lowest' if self.mode == 'min' else 'highest'} first"

    def badness(self, value: float | None) -> float:
        """A key that sorts the best value first, and a missing one last."""
        if value is None:
            return float("inf")
        return value if self.mode == "min" else -value


def best_and_last(
    run: Run, goal: Goal, steps: Container[int] | None = None, survey: Survey | None = None
) -> tuple[Result | None, Result | None]:
    """A run's best result and its last. Of equal ones the earliest is the best. With `steps`, only those count."""
    best = last = None
    for result in _results_backwards(run, goal.name, survey):
        if steps is None or result.step in steps:
            last = last or result
            if result.value is not None and (best is None or goal.badness(result.value) <= goal.badness(best.value)):
                best = result
    return best, last


def diverged_step(run: Run, goal: Goal | None, latest: Values, survey: Survey | None) -> int | None:
    """Where the goal's result or a loss has stopped being finite for good, or a loss has exploded for good."""
    found = []
    for name, value in latest.items():
        is_loss = "loss" in name.lower()
        if (is_loss or (goal and name == goal.name)) and (value is None or (is_loss and abs(value) > EXPLODED)):
            first = next(filter(None, (finite(record[name]) for record in read_metrics(run, name))), 1)
            unit = max(1, abs(first)) if is_loss else math.inf
            is_beyond = value is None or abs(value) > EXPLODED * unit
            if is_beyond and (step := _start_of_the_end(run, name, EXPLODING * unit, survey)) is not None:
                found.append(step)
    return min(found, default=None)


def final_results(run: Run) -> Record:
    """What results.json has, by dotted name. A script with a Session may have one of its own beside launcher's."""
    found: Record = {}
    for path in dict.fromkeys([run.results, run.path / "results.json"]):
        with suppress(OSError, ValueError):
            if isinstance(values := json.loads(path.read_bytes()), dict):
                found.update(_flat(values))
    return found


def _flat(values: Record, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        yield from _flat(value, f"{prefix}{name}.") if isinstance(value, dict) else [(f"{prefix}{name}", value)]


def _start_of_the_end(run: Run, name: str, limit: float, survey: Survey | None) -> int | None:
    """The first of the last steps, if those have no value within the limit."""
    start = None
    for step, values in kept_metrics(run, survey, name):
        if (value := values[name]) is not None and abs(value) <= limit:
            break
        start = step
    return start


def _results_backwards(run: Run, name: str, survey: Survey | None) -> Iterable[Result]:
    values = None
    for step, values in kept_metrics(run, survey, name):
        yield Result(values[name], step)
    if values is None and name in (results := final_results(run)):
        yield Result(finite(results[name]), results["step"] if finite(results.get("step")) is not None else None)
