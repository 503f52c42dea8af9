"""Sets runs side by side, best first."""

import math
import os
import re
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from launcher.actions.run_settings import differing, is_seed, settings_of, shapes_results
from launcher.config.direction import Mode, direction
from launcher.config.tree import Tree
from launcher.errors import UserError, suggestion
from launcher.runs.changes import Change, read_changes
from launcher.runs.directory import Run, is_sweep, read_versioned
from launcher.runs.files import Record
from launcher.runs.finding import gather_runs, locate
from launcher.runs.metrics import Survey, Values, finite, survey_metrics
from launcher.runs.results import Goal, Result, best_and_last, diverged_step, final_results
from launcher.slurm.status import status_of, statuses
from launcher.supervisor.status import Status

_HELD_OUT = re.compile(r"(val|eval|dev(?![a-z]))", re.IGNORECASE)


@dataclass
class Row:
    status: Status
    label: str  # its path below the folder that holds all the runs
    settings: Record  # those that differ between the runs
    changes: list[Change]
    is_command: bool
    survey: Survey | None  # for a script that writes its own metrics
    best: Result | None = None
    last: Result | None = None
    diverged_step: int | None = None

    @property
    def has_diverged(self) -> bool:
        return self.diverged_step is not None

    @property
    def latest(self) -> Values:
        return self.survey.latest if self.survey else self.status.metrics

    @cached_property
    def results(self) -> Record:
        return final_results(self.status.run)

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
        if self.survey and not self.results and self.status.run.results.exists():
            found.append("results.json is left out. Make it a JSON object of names and values.")
        return found

    @property
    def value(self) -> float | None:
        return self.best.value if self.best else None

    @property
    def rank_hours(self) -> float:
        return sum(self._rank_hours_by_submission().values())

    @cached_property
    def gpu_hours(self) -> float:
        """A resume may have moved the run to GPUs, or off them."""
        run, hours = self.status.run, 0.0
        for submission, rank_hours in self._rank_hours_by_submission().items():
            own = run.submission_file(submission, "config.json")
            if read_versioned(own if own.exists() else run.first_config)["resources"]["gpus"]:
                hours += rank_hours
        return hours

    def _rank_hours_by_submission(self) -> dict[int, float]:
        hours: dict[int, float] = {}
        for attempt in self.status.history.attempts:
            used = max(0.0, attempt.end_time - attempt.start_time) * (attempt.ranks or 0) / 3600
            hours[attempt.submission] = hours.get(attempt.submission, 0.0) + used
        return hours


@dataclass
class SeedGroup:
    """Runs that differ only in their seed, best first."""

    rows: list[Row]

    @property
    def values(self) -> list[float]:
        return [row.value for row in self.rows if row.value is not None and not row.has_diverged]

    @property
    def mean(self) -> float | None:
        return statistics.mean(self.values) if self.values else None

    @property
    def deviation(self) -> float | None:
        return statistics.stdev(self.values) if len(self.values) > 1 else None


@dataclass
class Comparison:
    goal: Goal | None  # None if the runs have reported nothing to go by
    keys: list[str]  # of the settings that differ
    rows: list[Row]

    @cached_property
    def uses_gpus(self) -> bool:
        return any(row.gpu_hours for row in self.rows)

    @cached_property
    def group_keys(self) -> list[str]:
        return [key for key in self.keys if shapes_results(key) and not is_seed(key)]

    def seed_groups(self) -> list[SeedGroup]:
        groups: dict[str, SeedGroup] = {}
        for row in self.rows:
            changes = [change for change in row.changes if shapes_results(change.key)]
            alike = repr(([row.settings[key] for key in self.group_keys], changes))
            groups.setdefault(alike, SeedGroup([])).rows.append(row)
        return sorted(groups.values(), key=lambda group: self.goal.badness(group.mean) if self.goal else 0)


def compare(runs: Sequence[Run], by: str | None = None, mode: Mode | None = None) -> Comparison:
    found = statuses(runs)
    configs = [run.config_values() for run in runs]
    settings = [settings_of(config) for config in configs]
    keys, home = differing(settings), os.path.commonpath([run.path.parent for run in runs])
    rows = [
        Row(
            status,
            os.path.relpath(status.run.path, home),
            {key: own.get(key) for key in keys},
            read_changes(status.run, status.history),
            bool(config.get("command")),
            survey_metrics(status.run) if config.get("command") and not status.latest else None,
        )
        for status, config, own in zip(found, configs, settings, strict=True)
    ]
    goal = _choose_goal(rows, [Tree(config) for config in configs], by, mode)
    for row in rows:
        if goal:
            row.best, row.last = best_and_last(row.status.run, goal, survey=row.survey)
        row.diverged_step = diverged_step(row.status.run, goal, row.latest, row.survey)
    return Comparison(goal, keys, sorted(rows, key=lambda row: _place(row, goal)))


def _place(row: Row, goal: Goal | None) -> tuple[bool, bool, float]:
    """The healthy by their value, then those that have diverged, then those with no value."""
    return row.value is None, row.has_diverged, goal.badness(row.value) if goal else 0


def best_checkpoint(name: str | Path) -> Path:
    """Of a run, or of the best run of a sweep."""
    if os.path.isfile(os.path.expanduser(name)):
        raise UserError(
            f"--best chooses among a run's checkpoints, and {name} is a file. Name the run, or drop --best."
        )
    runs = gather_runs([name])
    run = _with_the_best_checkpoint(runs) if is_sweep(locate(name)) else runs[0]
    if run.config_values().get("command") and not status_of(run).latest:
        raise UserError(
            f"--best: the command of {run.path} keeps its own checkpoints. Take the file that it has saved."
        )
    if not (result := run.config_values()["checkpoint"]["best"]):
        raise UserError(
            f"--best: {run.path} keeps no best checkpoint, since checkpoint.best is not set. Set it to a result's "
            "name in your next run. For this one's last checkpoint, name it without --best."
        )
    if not run.best_checkpoint.exists():
        raise UserError(
            f"--best: {run.path} has saved no checkpoint with a value of {result}. "
            "Wait for one, or name the run without --best."
        )
    return run.best_checkpoint


def _with_the_best_checkpoint(runs: Sequence[Run]) -> Run:
    """By the value that each best.pt was saved for. A run may have logged a better one that it could not save."""
    from launcher.core import checkpoints  # imports torch

    goal = compare(runs).goal

    def badness(run: Run) -> float:
        if not (goal and run.config_values()["checkpoint"]["best"] == goal.name and run.best_checkpoint.exists()):
            return math.inf
        saved = checkpoints.load(run.best_checkpoint, mapped=True)
        return goal.badness(saved["best"]["value"])

    return min(runs, key=badness)


def _choose_goal(rows: list[Row], configs: list[Tree], by: str | None, mode: Mode | None) -> Goal | None:
    names = Counter(name for row in rows for name in row.names)
    configured = Counter(filter(None, (config.get(("checkpoint", "best")) for config in configs)))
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
