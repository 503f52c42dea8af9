"""Changes a run's settings as `resume` does, for tests that start its next attempt themselves."""

from launcher.actions.drafts import draft_from_stored
from launcher.actions.steering import check_steering, for_a_script
from launcher.config.changes import refuse_harmful_changes
from launcher.config.layers import Flags
from launcher.config.overrides import parse_overrides
from launcher.runs.directory import Run, write_config
from launcher.runs.history import read_history


def change(path, *words):
    run = Run(path)
    old, overrides = run.config(), parse_overrides(words)
    if old.command:
        overrides = list(map(for_a_script, overrides))
    new = draft_from_stored(old, run.config_file(), overrides, Flags()).config
    refuse_harmful_changes(old, new, lambda key: False)
    if old.command:
        check_steering(run, old, new)
    write_config(run.submission_file(len(read_history(run).submissions) + 1, "config.json"), new)
