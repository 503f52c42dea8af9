"""Turns `rerun` into a checked plan: a new run from step 0, with the code, config and resources of another."""

import time
from pathlib import Path

from launcher.actions.after import After, keys_of
from launcher.actions.command_code import check_command
from launcher.actions.drafts import draft_from_stored
from launcher.actions.loggers import check_loggers
from launcher.actions.planning import Plan, PlannedRun, new_folder, with_reply
from launcher.actions.preflight import run_preflight
from launcher.actions.running import refuse_job_keys, text_of, with_watch_implied
from launcher.config.layers import Flags
from launcher.config.overrides import Override, Overrides, parse_overrides
from launcher.config.placeholders import BEST
from launcher.config.preflight import PreflightRequest
from launcher.config.schema import Config
from launcher.config.section import changed
from launcher.errors import UserError
from launcher.runs.directory import Run
from launcher.runs.finding import RUNS, find_run
from launcher.runs.workspace import written_by
from launcher.slurm.status import status_of

CLOCK_SECONDS = 0.05  # a file's time is taken from a coarser clock than an event's


def plan_rerun(
    name: str | Path, overrides: Overrides, flags: Flags, run_dir: str | Path | None, after: str | Path | None = None
) -> Plan:
    """It takes the code and the config that the old run had last."""
    awaited = After(after)
    parent = find_run(awaited.find(name))
    old, changes = parent.config(), parse_overrides(overrides)
    if not parent.code().is_dir():
        raise UserError(f"{parent.path} has no copy of its code, so it cannot be run again. Start it as you did then.")
    if old.validation.only:
        raise UserError(f"{parent.path} is an evaluation, which has no step 0. Use `launcher eval` again.")
    label = f"{awaited.wait.name}-best" if awaited.wait and name == BEST else parent.name
    planned = PlannedRun(Run(new_folder(run_dir, RUNS, f"{label}-rerun")), old, parent=parent)
    plan = Plan(planned.run.path, [planned])
    typed = [*keys_of(changes), *(("command", "values", each.key) for each in changes)]
    plan.wait_for(awaited.wait_as_heir(name, parent, typed))
    if old.command:
        if planned.wait and planned.wait.heir and not parent.folder_link.is_symlink():
            raise UserError(f"--after: {parent.name} may yet write to the project. Rerun it once it has completed.")
        planned.config = _command_config(parent, old, changes, flags)
        planned.has_own_folder, planned.left_out = True, _outputs_of(parent)
        if count := len(planned.left_out):
            plan.notes.append(
                f"It starts without the {count:,} file(s) written to the project while {parent.name} ran."
            )
        plan.cautions += check_command(planned.config, has_copy=True)
        return plan
    tree, config = draft = draft_from_stored(old, parent.config_file(), changes, flags)
    if old.scaling.enabled and (config.resources.ranks != old.resources.ranks or config.scaling != old.scaling):
        raise UserError(f"{parent.name}'s config is scaled to {old.resources.ranks} ranks already. Submit it anew.")
    if config.scaling.enabled != old.scaling.enabled or config.named_files() != old.named_files():
        raise UserError("A rerun cannot take up scaling, or a file that the old run has no copy of. Submit it anew.")
    check_loggers([draft], parent.code(), is_new=False)
    [reply] = run_preflight([PreflightRequest(tree, config, parent.code())])
    planned.config, planned.samples = with_reply(config, reply), reply.samples
    planned.config.check_sizes(reply.samples)
    return plan


def _command_config(parent: Run, old: Config, changes: list[Override], flags: Flags) -> Config:
    """The name of a swept placeholder gives it another value. The optimizers start as the script makes them."""
    assert old.command
    values = old.command.values | {each.key: text_of(each) for each in changes if each.key in old.command.values}
    settings = [each for each in changes if each.key not in values]
    refuse_job_keys(settings)
    base = changed(old, {"command.values": values, "command.optimizers": {}})
    draft = draft_from_stored(base, parent.config_file(), with_watch_implied(settings, old.command.watch), flags)
    check_loggers([draft], parent.code(), is_new=False)
    return draft.config


def _outputs_of(run: Run) -> list[str]:
    """What it has written to the project, which a script would take for its own checkpoints."""
    status = status_of(run)
    spans = [(each.start_time, each.end_time + CLOCK_SECONDS) for each in status.history.attempts]
    if status.is_live and spans:
        spans.append((spans[-1][0], time.time() + CLOCK_SECONDS))
    return written_by(run, spans)
