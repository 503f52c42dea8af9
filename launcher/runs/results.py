"""Judges runs by a result: each one's best value, whether it has diverged, and their order."""

import json
import math
import re
from collections import Counter
from collections.abc import Container, Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple, TypeVar

from launcher.config.direction import Mode, direction
from launcher.config.tree import Tree
from launcher.errors import UserError, suggestion
from launcher.runs.directory import Run
from launcher.runs.files import Record, flat
from launcher.runs.history import History, read_history
from launcher.runs.metrics import Survey, Values, finite, kept_metrics, read_metrics, survey_metrics

# In units of a loss's first value, or of 1 if that is more.
EXPLODED, EXPLODING = 1e6, 10

_HELD_OUT = re.compile(r"(val|eval|dev(?![a-z]))", re.IGNORECASE)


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
                found.update(flat(values))
    return found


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


class Scores:
    """What a run has logged. `rank` fills in how it has done by the goal."""

    def __init__(self, run: Run, history: History, config: Record, label: str) -> None:
        self.run, self.config, self.label = run, Tree(config), label
        self.is_command = bool(config.get("command"))
        reported = history.last_with_steps
        self.survey = survey_metrics(run) if self.is_command and not reported else None  # it writes its own metrics
        self.latest: Values = self.survey.latest if self.survey else reported.metrics if reported else {}
        self.best: Result | None = None
        self.last: Result | None = None
        self.diverged_step: int | None = None

    @property
    def has_diverged(self) -> bool:
        return self.diverged_step is not None

    @cached_property
    def results(self) -> Record:
        return final_results(self.run)

    @property
    def names(self) -> list[str]:
        """Of all its numbers."""
        own = [name for name, value in self.results.items() if finite(value) is not None] if self.is_command else []
        return [name for name in dict.fromkeys([*self.latest, *own]) if name != "step"]

    @property
    def left_out(self) -> list[str]:
        """A sentence for each thing that a script has written and that cannot be used."""
        found = self.survey.left_out if self.survey else []
        if self.survey and not self.results and self.run.results.exists():
            found.append("results.json is left out. Make it a JSON object of names and values.")
        return found

    @property
    def value(self) -> float | None:
        return self.best.value if self.best else None


Ranked = TypeVar("Ranked", bound=Scores)


def rank(rows: Sequence[Ranked], by: str | None = None, mode: Mode | None = None) -> tuple[Goal | None, list[Ranked]]:
    """The goal, which is None if the runs have logged nothing to go by, and the runs best first."""
    goal = _choose_goal(rows, by, mode)
    for row in rows:
        if goal:
            row.best, row.last = best_and_last(row.run, goal, survey=row.survey)
        row.diverged_step = diverged_step(row.run, goal, row.latest, row.survey)
    return goal, sorted(rows, key=lambda row: _place(row, goal))


def best_run(runs: Sequence[Run]) -> Run:
    goal, [first, *_] = rank([Scores(run, read_history(run), run.config_values(), run.name) for run in runs])
    if goal is None or first.value is None or first.has_diverged:
        why = f"none has a sound value of {goal.name}" if goal else "none has logged a loss or another usual result"
        raise UserError(
            f"{{best}}: {runs[0].path.parent} has no best run, since {why}. "
            "Choose one with `launcher compare --by KEY`, and submit this run anew with its path."
        )
    return first.run


def _place(row: Scores, goal: Goal | None) -> tuple[bool, bool, float]:
    """The healthy by their value, then those that have diverged, then those with no value."""
    return row.value is None, row.has_diverged, goal.badness(row.value) if goal else 0


def _choose_goal(rows: Sequence[Scores], by: str | None, mode: Mode | None) -> Goal | None:
    names = Counter(name for row in rows for name in row.names)
    configs = [row.config for row in rows]
    configured = Counter(
        filter(None, (each.get(("checkpoint", "best")) or each.get(("prune", "key")) for each in configs))
    )
    if by and names and by not in names and by not in configured:
        left_out = next((f" In {row.label}, {row.left_out[0]}" for row in rows if row.left_out), "")
        raise UserError(f"--by: no run has logged {by!r}. {suggestion(by, names)}{left_out}")
    if not (name := by or (configured.most_common()[0][0] if configured else _likeliest_result(names, configs[0]))):
        return None
    modes = [mode] if mode else list({each for config in configs if (each := direction(name, config))})
    if len(modes) != 1:
        problem = "The runs disagree on" if modes else "Neither its name nor the config says"
        raise UserError(f"{problem} whether the lowest or the highest {name} is the best. Give --min or --max.")
    return Goal(name, modes[0])


def _likeliest_result(names: Counter[str], config: Tree) -> str | None:
    """A validation's loss, or another of its results, or else the same of the training."""
    known = [name for name, _ in names.most_common() if direction(name, config) and not name.endswith("per_second")]
    return min(known, key=lambda name: (not _HELD_OUT.match(name), not name.endswith("loss")), default=None)
