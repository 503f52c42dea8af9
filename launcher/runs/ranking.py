"""Orders runs by their results. `compare` and `{best}` share this, so they name the same winner."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import TypeVar

from launcher.config.direction import Mode, direction
from launcher.config.tree import Tree
from launcher.errors import UserError, suggestion
from launcher.runs.directory import Run
from launcher.runs.files import Record
from launcher.runs.history import History, read_history
from launcher.runs.metrics import Values, finite, survey_metrics
from launcher.runs.results import Goal, Result, best_and_last, diverged_step, final_results

_HELD_OUT = re.compile(r"(val|eval|dev(?![a-z]))", re.IGNORECASE)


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
        found = []
        if self.survey and (count := self.survey.unusable_lines):
            lines = "1 line of metrics.jsonl is" if count == 1 else f"{count:,} lines of metrics.jsonl are"
            found.append(f'{lines} left out. Make each a JSON object with a number as its "step".')
        if self.survey and self.survey.quoted:
            found.append(f"Values of {min(self.survey.quoted)!r} are left out. Write them without quotes.")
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
