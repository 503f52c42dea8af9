"""Turns `run` into a checked plan: the user's own command in place of a job. Nothing is written or queued here."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from launcher.actions.after import After
from launcher.actions.command_code import check_command, command_sources
from launcher.actions.drafts import Draft, draft
from launcher.actions.loggers import check_loggers
from launcher.actions.planning import Plan, PlannedRun, new_folder, refuse_mixed_places
from launcher.actions.sweeping import earlier_samples, run_paths
from launcher.config.layers import Flags
from launcher.config.overrides import Override, parse_overrides, parse_sweep
from launcher.config.placeholders import BUILT_IN, names_in
from launcher.config.schema import Config
from launcher.config.tree import Origin, Tree
from launcher.config.words import module_of, script_index
from launcher.errors import UserError
from launcher.runs.directory import Run
from launcher.runs.finding import RUNS

JOB_SECTIONS = ("job", "params", "train", "optimizers", "validation", "callbacks", "scaling")
_OWN_SECTIONS = ("resources", "slurm", "recovery")  # a swept key of these is ours, even if the command names it too


def plan_run(
    words: Sequence[str],
    overrides: Sequence[str],
    flags: Flags,
    run_dir: str | Path | None,
    sweep: Sequence[str] = (),
    per_node: bool = False,
    after: str | Path | None = None,
    samples: int | None = None,
) -> Plan:
    if not words:
        raise UserError("There is no command. Put it after --, as in: launcher run --local -- python train.py")
    shared, variants = parse_overrides(overrides), parse_sweep(sweep, samples)
    awaited, is_swept = After(after), any(each.key == "best" for each in variants[0])
    awaited.fill_in_best([each.layer for each in shared])
    known = {"best": awaited.best()} if not is_swept and awaited.is_asked_for_best(words) else {}
    earlier = earlier_samples(run_dir, samples)
    folder = earlier[0].path.parent if earlier else new_folder(run_dir, RUNS, _name_of(words))
    drafts = [_draft(words, known, per_node, shared, variant, flags) for variant in variants]
    refuse_mixed_places(drafts)
    check_loggers(drafts)
    configs = [each.config for each in drafts]
    paths = run_paths(folder, variants, bool(samples))
    runs = [PlannedRun(Run(path), each, has_own_folder=bool(sweep)) for path, each in zip(paths, configs, strict=True)]
    cautions = [each for config in configs for each in check_command(config, has_copy=bool(earlier))]
    cautions += _warnings_about_lists(variants)
    plan = Plan(folder, runs, None if earlier else command_sources(configs), cautions=cautions)
    plan.add_to(earlier)
    plan.wait_for(awaited.wait)
    return plan


def refuse_job_keys(overrides: Sequence[Override]) -> None:
    """A profile may have them, but one that was typed for this command would silently do nothing."""
    for override in overrides:
        if override.key.partition(".")[0] in JOB_SECTIONS and override.key not in ("train.workers", "train.device"):
            raise UserError(f"{override.key} is a setting of a Job. A command's own arguments go after --.")


def with_watch_implied(overrides: Sequence[Override], watch: str | None = None) -> list[Override]:
    """To give a hang timeout is to ask for the watchdog."""
    asks = watch is None and any(override.key == "recovery.hang_timeout" for override in overrides)
    return [*parse_overrides({"command.watch": "output"} if asks else {}), *overrides]


def text_of(override: Override) -> str:
    """The value for a placeholder. A number stays as it was typed."""
    value = override.layer.get(tuple(override.key.split(".")))
    return value if isinstance(value, str) else override.text


def _draft(
    words: Sequence[str],
    known: dict[str, str],
    per_node: bool,
    shared: list[Override],
    variant: Sequence[Override],
    flags: Flags,
) -> Draft:
    named = {name for word in words for name in names_in(word)}
    values, settings = dict(known), list(shared)
    for each in variant:
        section = each.key.partition(".")[0]
        if each.key in (*BUILT_IN, "checkpoint"):
            raise UserError(f"--sweep {each.key}: launcher fills in {{{each.key}}} itself. Choose another name.")
        if each.key in named:
            values[each.key] = text_of(each)
        elif section not in Config.model_fields or section in JOB_SECTIONS:
            raise UserError(f"--sweep {each.key}: the command never uses it. Write {{{each.key}}} where it belongs.")
        if each.key not in named or section in _OWN_SECTIONS:
            settings.append(each)
    refuse_job_keys(settings)
    command = {"words": list(words), "folder": os.getcwd(), "values": values, "per_node": per_node}
    base = Tree({"command": command}, {(): Origin("the command line", Path.cwd())})
    return draft(base, with_watch_implied(settings), flags, in_sweep=bool(variant))


def _warnings_about_lists(variants: Sequence[Sequence[Override]]) -> Iterator[str]:
    """Nothing says which type a command expects, so it may be that the list is meant."""
    for first, *others in zip(*variants, strict=True):
        if re.fullmatch(r"\[.*,.*\]", first.text) and all(each.text == first.text for each in others):
            yield f"--sweep {first.key}={first.text} has one value, a list. For a run with each, drop the brackets."


def _name_of(words: Sequence[str]) -> str:
    index = script_index(words)
    return (module_of(words) if index is None else None) or Path(words[index or 0]).stem
