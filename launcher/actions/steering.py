"""Checks the changes that `resume` makes to a run's optimizers against what the run has reported."""

import json
import math
from collections.abc import Iterator

from launcher.actions.planning import PlannedRun
from launcher.config.overrides import Override
from launcher.config.schema import Config, decay_length
from launcher.config.tree import Tree
from launcher.errors import UserError
from launcher.runs.directory import Run
from launcher.slurm.status import status_of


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


def warnings_about_repeats(overrides: list[Override], old: Config, new: Config) -> Iterator[str]:
    is_typed = any(each.key.startswith("optimizers.") for each in overrides)
    if is_typed and old.command and new.command and old.command.optimizers == new.command.optimizers:
        yield (
            "These optimizer settings were applied earlier, and are not applied again if a scheduler has moved on "
            "since. To set one anew, give it another value."
        )


def warnings_about_decay(planned: PlannedRun, new: Config) -> Iterator[str]:
    """`planned` still has its old config."""
    old, status = planned.config, planned.status or (planned.parent and status_of(planned.parent))
    has_new_length = (old.train.steps, old.train.epochs) != (new.train.steps, new.train.epochs)
    if not (has_new_length and status and (total := status.total_steps)):
        return
    step = planned.status.step if planned.status else planned.checkpoint_step
    epoch_steps = new.train.steps_per_epoch(planned.samples) if planned.samples else 1
    for schedule in (optimizer.schedule for optimizer in old.optimizers.values() if optimizer.schedule.name == "wsd"):
        period = epoch_steps if schedule.interval == "epoch" else 1
        length = math.ceil(total / period)
        if step > (start := period * (length - decay_length(length, schedule.arguments.get("decay_steps")))):
            yield (
                f"{status.run.name} began its decay after step {start}, so its rate will jump. "
                "To avoid that, add --from-step with a checkpoint up to that step."
            )
            return
