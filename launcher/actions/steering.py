"""Checks the changes that `resume` makes to a run's optimizers against what the run has reported."""

import json
from collections.abc import Iterator

from launcher.actions.planning import PlannedRun
from launcher.config.overrides import Override
from launcher.config.schema import Config, decay_length
from launcher.config.tree import Tree
from launcher.errors import UserError
from launcher.runs.directory import Run


def for_a_script(override: Override) -> Override:
    """`optimizers.NAME.KEY` is typed as for a Job, and stored under `command`, where no key has a default."""
    if override.key.partition(".")[0] != "optimizers":
        return override
    origins = {("command", *key): origin for key, origin in override.layer.origins.items()}
    return Override(f"command.{override.key}", override.text, Tree({"command": override.layer.values}, origins))


def check_steering(run: Run, old: Config, new: Config) -> None:
    assert old.command and new.command
    file = run.script_optimizers
    known: dict[str, list[str]] = json.loads(file.read_bytes()) if file.exists() else {}
    for name, settings in new.command.optimizers.items():
        if settings == old.command.optimizers.get(name):
            continue
        for key in settings.model_dump():
            if not known:
                raise UserError(
                    f"optimizers.{name}.{key}: {run.name} has not given an optimizer to a Session or a callback. "
                    "Change the script's own arguments, with command.words=[...]."
                )
            if name not in known:
                raise UserError(
                    f"optimizers.{name}: {run.name} has no such optimizer. Choose from: {', '.join(known)}."
                )
            if key not in known[name]:
                raise UserError(
                    f"optimizers.{name}.{key} cannot change in {run.name}: its optimizer has no such setting, or a "
                    f"scheduler would set it back. These can: {', '.join(known[name]) or 'none'}."
                )


def doubts_about_decay(planned: PlannedRun, new: Config) -> Iterator[str]:
    """`planned` still has its old config."""
    old, status = planned.config, planned.status
    if not (status and status.total_steps) or (old.train.steps, old.train.epochs) == (
        new.train.steps,
        new.train.epochs,
    ):
        return
    for schedule in (optimizer.schedule for optimizer in old.optimizers.values()):
        if schedule.name == "wsd" and schedule.interval == "step":
            start = status.total_steps - decay_length(status.total_steps, schedule.arguments.get("decay_steps"))
            if status.step > start:
                yield (
                    f"{planned.run.name} began its decay after step {start}, so its rate will jump. "
                    "To avoid that, add --from-step with a checkpoint up to that step."
                )
                return
