"""The settings that `resume` has changed in a run, each with the step from which it holds."""

import json
from itertools import pairwise
from typing import Any, NamedTuple

from launcher.runs.directory import Run, read_shown, read_versioned
from launcher.runs.files import Record, flat, write_json
from launcher.runs.history import History, read_history

# What shapes the training. The rest says where it runs, and how it is watched.
_SECTIONS = ("params", "train", "optimizers", "command")


class Change(NamedTuple):
    step: int | None  # the steps that were done under the old value; None for a command that reports none
    key: str  # dotted, as `resume` takes it
    before: Any  # None if it was not set
    after: Any

    def __str__(self) -> str:
        before, after = ("unset" if value is None else json.dumps(value) for value in (self.before, self.after))
        return f"{self.key}: {before} -> {after}"


class _Stretch(NamedTuple):
    """Settings that hold from a step on."""

    step: int | None
    settings: Record


def read_changes(run: Run, history: History | None = None) -> list[Change]:
    """The run's changes, oldest first. One that was replaced before any of its steps were kept is left out."""
    history = history or read_history(run)
    if len(history.submissions) < 2 and not run.inherited_settings.exists():
        return []
    stretches = _stretches(run, history)
    return [
        Change(step, key, old.get(key), new.get(key))
        for (_, old), (step, new) in pairwise(stretches)
        for key in old | new
        if old.get(key) != new.get(key)
    ]


def inherit_settings(branch: Run, parent: Run, step: int) -> None:
    """Records what a run that starts from another's checkpoint was trained with until then."""
    first, *later = _stretches(parent, read_history(parent))
    kept = [first, *(stretch for stretch in later if (stretch.step or 0) < step)]
    write_json(branch.inherited_settings, {"format": 1, "step": step, "stretches": kept})


def _stretches(run: Run, history: History) -> list[_Stretch]:
    settings, stretches = training_settings(read_shown(run.first_config)), []
    step: int | None = 0
    if run.inherited_settings.exists():
        inherited = read_versioned(run.inherited_settings)
        step, stretches = inherited["step"], [_Stretch(*each) for each in inherited["stretches"]]
    elif "command.words" in settings and all(attempt.start_step is None for attempt in history.attempts):
        step = None
    stretches.append(_Stretch(step, settings))
    for submission in history.submissions:
        if (file := run.submission_file(submission.number, "config.json")).exists():
            settings = training_settings(read_shown(file))
        trained = [attempt for attempt in history.attempts_of(submission.number) if attempt.start_step is not None]
        # Until it starts, it is expected to go on from the last save.
        start = min((attempt.start_step or 0 for attempt in trained), default=step)
        if start is not None:  # what was done from there on has been dropped
            stretches[1:] = [stretch for stretch in stretches[1:] if (stretch.step or 0) < start]
        stretches.append(_Stretch(start, settings))
        step = trained[-1].saved_step if trained else step
    return stretches


def training_settings(config: Record) -> Record:
    """The settings that shape the training, by dotted key."""
    sections = ("command",) if config.get("command") else _SECTIONS
    settings = dict(flat({name: config.get(name) for name in sections}))
    return {key.replace("command.optimizers.", "optimizers.", 1): value for key, value in settings.items()}
