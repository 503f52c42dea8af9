"""Plans that start from what a run has saved: `resume`, `resume --from-step` and `eval`."""

import os
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path

from launcher.actions.after import After, keys_of
from launcher.actions.command_code import check_command, command_sources
from launcher.actions.comparing import best_checkpoint
from launcher.actions.drafts import Draft, draft_from_stored
from launcher.actions.loggers import LoggerCheck, check_loggers
from launcher.actions.planning import Plan, PlannedRun, code_of, new_folder, with_reply
from launcher.actions.preflight import Spool, run_preflight
from launcher.actions.running import refuse_job_keys, with_watch_implied
from launcher.actions.steering import check_steering, for_a_script, warnings_about_decay, warnings_about_repeats
from launcher.config.changes import changed_keys, refuse_harmful_changes
from launcher.config.layers import Flags
from launcher.config.overrides import Override, Overrides, parse_overrides
from launcher.config.placeholders import BEST
from launcher.config.preflight import PreflightReply, PreflightRequest
from launcher.config.schema import Config, Notify
from launcher.config.section import Key, leaves
from launcher.config.stored import read_stored
from launcher.config.tree import Tree
from launcher.errors import UserError, suggestion
from launcher.runs.directory import Run, is_run, is_sweep
from launcher.runs.files import Record
from launcher.runs.finding import RUNS, find_run, find_runs, locate
from launcher.runs.waits import Wait, read_wait
from launcher.runs.workspace import runs_inside_its_copy
from launcher.slurm.status import statuses
from launcher.supervisor.claims import refuse_if_live

_CHECKED_SECTIONS = ("params", "optimizers", "resources", "train")


def plan_resume(name: str | Path, overrides: Overrides, flags: Flags, new_code: bool = False) -> Plan:
    """For a sweep, the runs that are neither live nor done. A plan without runs means that nothing is left to do."""
    plan = Plan(locate(name), [])
    changes, resumes, in_sweep = parse_overrides(overrides), _Resumes(plan, new_code), is_sweep(plan.folder)
    pruned = 0
    for status in statuses(find_runs(name)):
        if in_sweep and status.state == "pruned":
            pruned += 1
            continue
        if in_sweep and status.is_live:
            plan.notes.append(f"{status.run.name} is still {status.state}.")
            continue
        refuse_if_live(status)
        old = status.run.config()
        request = _resume_request(status.run, old, changes, flags, new_code, in_sweep)
        if status.state == "completed" and _length(request.config) == _length(old):
            at_step = f" at step {status.step}" if status.latest else ""
            unchanged = " Nothing was changed, since it has no more to do." if changes else ""
            plan.notes.append(f"{status.run.name} is done: it completed{at_step}.{unchanged}")
            continue
        plan.cautions += warnings_about_repeats(changes, old, request.config)
        resumes.add(PlannedRun(status.run, old, status=status), request)
    if pruned:
        plan.notes.append(f"{pruned:,} pruned run(s) are left alone. To take one up again, resume it by its name.")
    resumes.finish()
    plan.wait_for(next(filter(None, (read_wait(planned.run) for planned in plan.runs)), None))
    return plan


def _length(config: Config) -> object:
    """What must change for a completed run to have more to do."""
    return config.command.words if config.command else (config.train.steps, config.train.epochs)


def plan_branch(
    name: str | Path, step: int, overrides: Overrides, flags: Flags, run_dir: str | Path | None, new_code: bool
) -> Plan:
    """Resumes from a chosen step into a new run, and leaves the old one as it is."""
    parent = find_run(name)
    if step not in (steps := parent.checkpoint_steps()):
        raise UserError(
            f"--from-step: {parent.path} has no checkpoint of step {step}. {suggestion('', map(str, steps))}"
        )
    folder = new_folder(run_dir, RUNS, f"{parent.name}-from-{step}")
    old = parent.config()
    planned = PlannedRun(Run(folder), old, checkpoint=parent.checkpoint(step), checkpoint_step=step, parent=parent)
    planned.has_own_folder = parent.folder_link.is_symlink()
    resumes = _Resumes(plan := Plan(folder, []), new_code)
    resumes.add(planned, _resume_request(parent, old, parse_overrides(overrides), flags, new_code))
    resumes.finish()
    return plan


def plan_eval(
    name: str | Path,
    overrides: Overrides,
    flags: Flags,
    run_dir: str | Path | None,
    new_code: bool,
    after: str | Path | None = None,
    best: bool = False,
) -> Plan:
    """An evaluation is a small run of its own, so it is supervised and requeued like any other."""
    awaited, typed_name = After(after), name
    refuse_command(name := awaited.find(name), "eval")
    wait, checkpoint, step = awaited.wait, None, 0
    changes = [*parse_overrides(overrides), *parse_overrides({"validation.only": True})]
    if wait and (parent := _awaited_run(name, wait)):
        old, best = parent.config(), best or _names_the_best(name)
        if best and not old.checkpoint.best:
            raise UserError(f"{parent.path} keeps no best checkpoint, since checkpoint.best is not set. Drop --best.")
        wait = awaited.wait_as_heir(typed_name, parent, keys_of(changes), new_code, "best" if best else "last")
    else:
        from launcher.job.weights.files import read_checkpoint  # imports torch

        checkpoint, state = read_checkpoint(best_checkpoint(name) if best else name, with_weights=False)
        parent = Run(checkpoint.parents[1]) if Run(checkpoint.parents[1]).exists() else None
        old, step = parent.config() if parent else read_stored(state["config"], checkpoint), state["step"]
    unwatched = old.model_copy(update={"loggers": [], "notify": Notify()})
    tree, config = draft = draft_from_stored(unwatched, checkpoint or Path(name), changes, flags)
    request = PreflightRequest(tree, config, parent.code() if parent and not new_code else None, is_new=False)
    check_loggers([draft], request.code, is_new=False)
    [reply] = run_preflight([request])
    if checkpoint:
        reply = replace(reply, params=params_as_trained(state["config"]["params"], reply, keys_of(changes)))
    is_a_stand_in = wait and typed_name == BEST
    home = parent.path / "evals" if parent and os.access(parent.path, os.W_OK) and not is_a_stand_in else RUNS
    folder = new_folder(run_dir, home, f"eval-step-{step}" if checkpoint else "eval-at-end")
    config = with_reply(config, reply)
    planned = PlannedRun(Run(folder), config, checkpoint=checkpoint, checkpoint_step=step, parent=parent, trains=False)
    plan = Plan(folder, [planned], None if request.code else code_of([request], [reply]))
    plan.wait_for(wait)
    return plan


def params_as_trained(saved: Record, reply: PreflightReply, typed: list[Key]) -> Record:
    """A resume may have changed some since the checkpoint was saved. Those that were typed stay."""
    now, then = Tree({"params": reply.params}), Tree({"params": saved})
    merged = now.merged()
    for source, keys in ((then, [("params", *key) for key in reply.changeable_keys]), (now, typed)):
        for key in (key for key in keys if source.get(key, ...) is not ...):
            merged.put(key, source.get(key))
    return merged.values["params"]


def _awaited_run(name: str | Path, wait: Wait) -> Run | None:
    """The one that `name` stands for, if its checkpoint is still to come."""
    path = Path(os.path.expanduser(name))
    folders = [path.parent.parent] if _names_the_best(name) else [path, RUNS / path]
    paths = [str(folder.resolve()) for folder in folders]
    if wait.folder in paths and wait.folder not in wait.identities:
        raise UserError(f"{name} is a sweep, whose best run is not known yet. Write '{BEST}' in its place.")
    return next((Run(Path(path)) for path in paths if path in wait.identities), None)


def _names_the_best(name: str | Path) -> bool:
    return Path(name).parts[-2:] == ("checkpoints", "best.pt")


def refuse_command(name: str | Path, action: str) -> None:
    """For the actions that need a Job. `name` may be a run, a checkpoint file, or neither."""
    folder = next(filter(is_run, (Path(os.path.expanduser(name)), RUNS / name)), None)
    if folder and Run(folder).config_values().get("command"):
        raise UserError(f"`{action}` needs a Job, and {name} is the run of a command. Use a script of your own on it.")


def _resume_request(
    run: Run, old: Config, overrides: list[Override], flags: Flags, new_code: bool, in_sweep: bool = False
) -> PreflightRequest:
    if old.command and not run.code().exists():
        raise UserError(f"{run.path} has no copy of its code. Start its script again, with LAUNCHER_RUN={run.path}.")
    if old.command:
        overrides = [for_a_script(each) for each in overrides]
        refuse_job_keys(overrides)
        overrides = with_watch_implied(overrides, old.command.watch)
    tree, config = draft_from_stored(old, run.first_config, overrides, flags, in_sweep)
    awaited = Path(wait.folder) if (wait := read_wait(run)) else None
    return PreflightRequest(tree, config, None if new_code else run.code(), False, run.path, old, awaited)


class _Resumes:
    """Checks runs for a plan. Each comes with its old config, and gets into the plan with the new one."""

    def __init__(self, plan: Plan, new_code: bool) -> None:
        self.plan, self.new_code, self.needs_preflight = plan, new_code, new_code
        self.logger_check = LoggerCheck(is_new=False)
        self.jobs = Spool[tuple[PlannedRun, PreflightRequest]]()

    def add(self, planned: PlannedRun, request: PreflightRequest) -> None:
        self.logger_check(Draft(request.tree, request.config), request.code)
        if request.config.command:
            self._add_command(planned, request.config)
            return
        refuse_harmful_changes(planned.config, request.config, lambda key: key[0] == "params")
        # With no queue to wait in and nothing new, the ranks' own checks come just as soon.
        self.needs_preflight = (
            self.needs_preflight
            or not request.config.resources.local
            or any(key[0] in _CHECKED_SECTIONS for key in changed_keys(planned.config, request.config))
        )
        self.jobs.append((planned, request))

    def finish(self) -> None:
        plan = self.plan
        if plan.runs and self.new_code:
            plan.code = command_sources([planned.config for planned in plan.runs])
            if runs_inside_its_copy(plan.runs[0].run):
                plan.code.has_links, plan.code.folder = True, None
        replies = run_preflight(request for _, request in self.jobs) if self.jobs and self.needs_preflight else []
        if replies and self.new_code:
            plan.code = code_of((request for _, request in self.jobs), replies)
        for (planned, request), reply in zip_longest(self.jobs, replies):
            planned.samples = reply.samples if reply else None
            plan.cautions += warnings_about_decay(planned, request.config)
            _change(planned, request.config, reply)
            plan.runs.append(planned)

    def _add_command(self, planned: PlannedRun, config: Config) -> None:
        refuse_harmful_changes(planned.config, config, lambda key: False)
        check_steering(planned.parent or planned.run, planned.config, config)
        self.plan.cautions += check_command(config, has_copy=not self.new_code)
        planned.config = config
        self.plan.runs.append(planned)


def _change(planned: PlannedRun, new: Config, reply: PreflightReply | None) -> None:
    if reply:
        # New code may bring new params, at their defaults.
        defaulted = dict(leaves(reply.params)).keys() - dict(leaves(new.params or {})).keys()
        free = {("params", *key) for key in reply.path_keys | reply.changeable_keys | defaulted}
        new = with_reply(new, reply)
        refuse_harmful_changes(planned.config, new, lambda key: any(key[: len(each)] == each for each in free))
    new.check_sizes(planned.samples)
    planned.config = new
    step = planned.status.step if planned.status else planned.checkpoint_step
    if (planned.total_steps or new.train.steps or step) < step:
        raise UserError(
            f"{planned.run.name} is at step {step}, past the new length. Raise train.steps or train.epochs."
        )
