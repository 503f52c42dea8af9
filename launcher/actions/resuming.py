"""Plans that start from what a run has saved: `resume`, `resume --from-step` and `eval`."""

import os
from pathlib import Path

from msgspec.structs import replace

from launcher.actions.command_code import check_command, command_sources
from launcher.actions.comparing import best_checkpoint
from launcher.actions.drafts import Draft, draft_from_stored
from launcher.actions.loggers import check_loggers
from launcher.actions.planning import Plan, PlannedRun, code_of, new_folder, wait_of, with_reply
from launcher.actions.preflight import run_preflight
from launcher.actions.running import refuse_job_keys, with_watch_implied
from launcher.actions.steering import check_steering, for_a_script, warnings_about_decay, warnings_about_repeats
from launcher.config.changes import changed_keys, refuse_harmful_changes
from launcher.config.layers import Flags
from launcher.config.overrides import Override, Overrides, parse_overrides
from launcher.config.preflight import PreflightReply, PreflightRequest
from launcher.config.schema import Config, Notify
from launcher.config.section import dotted, leaves
from launcher.config.stored import read_stored
from launcher.errors import UserError, suggestion
from launcher.runs.directory import Run, is_run, is_sweep
from launcher.runs.finding import RUNS, find_run, find_runs, locate
from launcher.runs.waits import LateEvaluation, Wait, read_wait
from launcher.runs.workspace import runs_inside_its_copy
from launcher.slurm.status import statuses
from launcher.supervisor.claims import refuse_if_live


def plan_resume(name: str | Path, overrides: Overrides, flags: Flags, new_code: bool = False) -> Plan:
    """For a sweep, the runs that are neither live nor done. A plan without runs means that nothing is left to do."""
    plan = Plan(locate(name), [])
    changes, requests = parse_overrides(overrides), []
    for status in statuses(find_runs(name)):
        if is_sweep(plan.folder) and status.is_live:
            plan.notes.append(f"{status.run.name} is still {status.state}.")
            continue
        refuse_if_live(status)
        old = status.run.config()
        request = _resume_request(status.run, old, changes, flags, new_code)
        if status.state == "completed" and _length(request.config) == _length(old):
            at_step = f" at step {status.step}" if status.latest else ""
            unchanged = " Nothing was changed, since it has no more to do." if changes else ""
            plan.notes.append(f"{status.run.name} is done: it completed{at_step}.{unchanged}")
            continue
        requests.append(request)
        repeats = warnings_about_repeats(changes, old, request.config)
        plan.doubts += [each for each in repeats if each not in plan.doubts]
        plan.runs.append(PlannedRun(status.run, old, status=status))
    _apply_changes(plan, requests, new_code)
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
    planned = PlannedRun(
        Run(folder),
        old,
        checkpoint=parent.checkpoint(step),
        checkpoint_step=step,
        parent=parent,
        earlier_metrics=parent.metrics,
        has_own_folder=parent.folder_link.is_symlink(),
    )
    plan = Plan(folder, [planned])
    _apply_changes(plan, [_resume_request(parent, old, parse_overrides(overrides), flags, new_code)], new_code)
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
    refuse_command(name, "eval")
    wait, checkpoint, step = wait_of(after), None, 0
    if wait and (parent := _awaited_run(name, wait)):
        old, best = parent.config(), best or _names_the_best(name)
        if best and not old.checkpoint.best:
            raise UserError(f"{parent.path} keeps no best checkpoint, since checkpoint.best is not set. Drop --best.")
        code = None if new_code else parent.code().name
        wait = replace(wait, evaluation=LateEvaluation(str(parent.path), best, old.params or {}, code))
    else:
        from launcher.job.weights.files import read_checkpoint  # imports torch

        checkpoint, state = read_checkpoint(best_checkpoint(name) if best else name, with_weights=False)
        parent = Run(checkpoint.parents[1]) if Run(checkpoint.parents[1]).exists() else None
        old, step = parent.config() if parent else read_stored(state["config"], checkpoint), state["step"]
    changes = [*parse_overrides(overrides), *parse_overrides({"validation.only": True})]
    unwatched = old.model_copy(update={"loggers": [], "notify": Notify()})
    tree, config = draft = draft_from_stored(unwatched, checkpoint or Path(name), changes, flags)
    request = PreflightRequest(tree, config, parent.code() if parent and not new_code else None, is_new=False)
    check_loggers([draft], request.code, is_new=False)
    [reply] = run_preflight([request])
    home = parent.path / "evals" if parent and os.access(parent.path, os.W_OK) else RUNS
    folder = new_folder(run_dir, home, f"eval-step-{step}" if checkpoint else "eval-at-end")
    planned = PlannedRun(
        Run(folder),
        with_reply(request.config, reply),
        checkpoint=checkpoint,
        checkpoint_step=step,
        parent=parent,
        trains=False,
    )
    plan = Plan(folder, [planned], None if request.code else code_of([request], [reply]))
    if checkpoint:
        plan.doubts += _params_changed_since(state["config"]["params"], old.params, reply)
    plan.wait_for(wait)
    return plan


def _params_changed_since(saved: object, latest: object, reply: PreflightReply) -> list[str]:
    now = dict(leaves(latest))
    return [
        f"The checkpoint was trained with params.{dotted(key)}={value}, which was later changed to {now[key]}. "
        "The later value is used unless you give one."
        for key, value in leaves(saved)
        if now.get(key, value) != value and any(key[: len(each)] == each for each in reply.changeable_keys)
    ]


def _awaited_run(name: str | Path, wait: Wait) -> Run | None:
    """The one that `name` stands for, if its checkpoint is still to come."""
    path = Path(os.path.expanduser(name))
    folders = [path.parent.parent] if _names_the_best(name) else [path, RUNS / path]
    paths = [str(folder.resolve()) for folder in folders]
    if wait.folder in paths and wait.folder not in wait.identities:
        raise UserError(f"{name} is a sweep, whose best run is not known yet. Name one of its runs.")
    return next((Run(Path(path)) for path in paths if path in wait.identities), None)


def _names_the_best(name: str | Path) -> bool:
    return Path(name).parts[-2:] == ("checkpoints", "best.pt")


def refuse_command(name: str | Path, action: str) -> None:
    """For the actions that need a Job. `name` may be a run, a checkpoint file, or neither."""
    folder = next(filter(is_run, (Path(os.path.expanduser(name)), RUNS / name)), None)
    if folder and Run(folder).config_values().get("command"):
        raise UserError(f"`{action}` needs a Job, and {name} is the run of a command. Use a script of your own on it.")


def _resume_request(run: Run, old: Config, overrides: list[Override], flags: Flags, new_code: bool) -> PreflightRequest:
    if old.command and not run.code().exists():
        raise UserError(f"{run.path} has no copy of its code. Start its script again, with LAUNCHER_RUN={run.path}.")
    if old.command:
        overrides = [for_a_script(each) for each in overrides]
        refuse_job_keys(overrides)
        overrides = with_watch_implied(overrides, old.command.watch)
    tree, config = draft_from_stored(old, run.first_config, overrides, flags)
    awaited = Path(wait.folder) if (wait := read_wait(run)) else None
    return PreflightRequest(tree, config, None if new_code else run.code(), False, run.path, old, awaited)


def _apply_changes(plan: Plan, requests: list[PreflightRequest], new_code: bool) -> None:
    """Each planned run comes with its old config, and leaves with the new one."""
    if requests:
        check_loggers([Draft(request.tree, request.config) for request in requests], requests[0].code, is_new=False)
    if requests and requests[0].config.command:
        _change_commands(plan, [request.config for request in requests], new_code)
        return
    needs_preflight = new_code
    for planned, request in zip(plan.runs, requests, strict=True):
        refuse_harmful_changes(planned.config, request.config, lambda key: key[0] == "params")
        sections = {key[0] for key in changed_keys(planned.config, request.config)}
        # With no queue to wait in and nothing new, the ranks' own checks come just as soon.
        needs_preflight |= not request.config.resources.local or bool(
            sections & {"params", "optimizers", "resources", "train"}
        )
    replies = run_preflight(requests) if requests and needs_preflight else []
    if new_code:
        plan.code = code_of(requests, replies)
    for index, (planned, request) in enumerate(zip(plan.runs, requests, strict=True)):
        planned.samples = replies[index].samples if replies else None
        plan.doubts += warnings_about_decay(planned, request.config)
        _change(planned, request.config, replies[index] if replies else None)


def _change_commands(plan: Plan, configs: list[Config], new_code: bool) -> None:
    for planned, config in zip(plan.runs, configs, strict=True):
        refuse_harmful_changes(planned.config, config, lambda key: False)
        check_steering(planned.parent or planned.run, planned.config, config)
        plan.doubts += [doubt for doubt in check_command(config, has_copy=not new_code) if doubt not in plan.doubts]
        planned.config = config
    if new_code:
        plan.code = command_sources(configs)
        if runs_inside_its_copy(plan.runs[0].run):
            plan.code.has_links, plan.code.folder = True, None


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
