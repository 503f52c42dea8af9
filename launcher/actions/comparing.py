"""Sets runs side by side, best first."""

import math
import os
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path

from launcher.actions.run_settings import differing, is_seed, settings_of, shapes_results
from launcher.config.direction import Mode
from launcher.errors import UserError
from launcher.runs.changes import read_changes
from launcher.runs.directory import Run, is_sweep, read_versioned
from launcher.runs.files import Record
from launcher.runs.finding import gather_runs, locate
from launcher.runs.history import Attempt
from launcher.runs.results import Goal, Scores, rank
from launcher.slurm.status import status_of, statuses
from launcher.supervisor.status import Status


class Row(Scores):
    def __init__(self, status: Status, config: Record, label: str, settings: Record) -> None:
        """`label` is its path below the folder that holds all the runs, and `settings` are those that differ."""
        super().__init__(status.run, status.history, config, label)
        self.status, self.settings = status, settings
        self.changes = read_changes(status.run, status.history)

    @property
    def rank_hours(self) -> float:
        return sum(map(_rank_hours, self.status.history.attempts))

    @cached_property
    def gpu_hours(self) -> float:
        """A resume may have moved the run to GPUs, or off them."""
        hours = 0.0
        for submission, attempts in groupby(self.status.history.attempts, lambda attempt: attempt.submission):
            own = self.run.submission_file(submission, "config.json")
            if read_versioned(own if own.exists() else self.run.first_config)["resources"]["gpus"]:
                hours += sum(map(_rank_hours, attempts))
        return hours


def _rank_hours(attempt: Attempt) -> float:
    return max(0.0, attempt.end_time - attempt.start_time) * (attempt.ranks or 0) / 3600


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
        Row(status, config, os.path.relpath(status.run.path, home), {key: own.get(key) for key in keys})
        for status, config, own in zip(found, configs, settings, strict=True)
    ]
    goal, ranked = rank(rows, by, mode)
    return Comparison(goal, keys, ranked)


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
