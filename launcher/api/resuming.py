"""Plans that start from what a run has saved: `resume`, `resume --from-step` and `eval`."""

import os
from collections.abc import Sequence
from pathlib import Path

from launcher.api.layers import Flags, resolve, stack, stored
from launcher.api.planning import Plan, PlannedRun, code_of, completed, new_folder
from launcher.backends.claims import refuse_if_live
from launcher.backends.status import statuses
from launcher.config.changes import changed_keys, refuse_harmful_changes
from launcher.config.checks import Answer, Question, ask
from launcher.config.schema import Config
from launcher.config.section import leaves
from launcher.config.validation import parse
from launcher.errors import UserError, suggestion
from launcher.runs.directory import RUNS, SWEEP_FILE, Run, find_runs, locate


def plan_resume(name: str | Path, overrides: Sequence[str], flags: Flags, new_code: bool = False) -> Plan:
    """For a sweep, the runs that are neither live nor done. A plan without runs means that nothing is left to do."""
    plan = Plan(locate(name), [])
    is_sweep = (plan.folder / SWEEP_FILE).exists()
    questions = []
    for status in statuses(find_runs(name)):
        if is_sweep and status.is_live:
            plan.notes.append(f"{status.run.name} is still {status.state}.")
            continue
        refuse_if_live(status)
        old = status.run.config()
        question = _resume_question(status.run, old, overrides, flags, new_code)
        length = question.config.train.steps, question.config.train.epochs
        if status.state == "completed" and length == (old.train.steps, old.train.epochs):
            plan.notes.append(f"{status.run.name} is done: it completed at step {status.step}.")
            continue
        questions.append(question)
        plan.runs.append(PlannedRun(status.run, old, status=status))
    _apply_changes(plan, questions, new_code)
    return plan


def plan_branch(
    name: str | Path, step: int, overrides: Sequence[str], flags: Flags, run_dir: str | Path | None, new_code: bool
) -> Plan:
    """Resumes from a chosen step into a new run, and leaves the old one as it is."""
    parent = Run.find(name)
    if step not in (steps := parent.checkpoint_steps()):
        raise UserError(
            f"--from-step: {parent.path} has no checkpoint of step {step}. {suggestion('', map(str, steps))}"
        )
    folder = new_folder(run_dir, RUNS, f"{parent.name}-from-{step}")
    old = parent.config()
    plan = Plan(
        folder, [PlannedRun(Run(folder), old, checkpoint=parent.checkpoint(step), checkpoint_step=step, parent=parent)]
    )
    _apply_changes(plan, [_resume_question(parent, old, overrides, flags, new_code)], new_code)
    return plan


def plan_eval(
    name: str | Path, overrides: Sequence[str], flags: Flags, run_dir: str | Path | None, new_code: bool
) -> Plan:
    """An evaluation is a small run of its own, so it is supervised and requeued like any other."""
    from launcher.training.weights import read_checkpoint  # imports torch

    checkpoint, state = read_checkpoint(name)
    parent = Run(checkpoint.parents[1]) if (checkpoint.parents[1] / "config.json").is_file() else None
    old = parent.config() if parent else parse(Config, state["config"])
    tree = stack(stored(old, checkpoint), [*overrides, "validation.only=true"], flags, is_new=False)
    question = Question(tree, resolve(tree), parent.code() if parent and not new_code else None, is_new=False)
    [answer] = ask([question])
    home = parent.path / "evals" if parent and os.access(parent.path, os.W_OK) else RUNS
    folder = new_folder(run_dir, home, f"eval-step-{state['step']}")
    planned = PlannedRun(
        Run(folder),
        completed(question.config, answer),
        checkpoint=checkpoint,
        checkpoint_step=state["step"],
        parent=parent,
    )
    return Plan(folder, [planned], None if question.code else code_of([question], [answer]))


def _resume_question(run: Run, old: Config, overrides: Sequence[str], flags: Flags, new_code: bool) -> Question:
    tree = stack(stored(old, run.path / "config.json"), overrides, flags, is_new=False)
    return Question(tree, resolve(tree), None if new_code else run.code(), False, run.path, old.params or {})


def _apply_changes(plan: Plan, questions: list[Question], new_code: bool) -> None:
    """Each planned run comes with its old config, and leaves with the new one."""
    needs_preflight = new_code
    for planned, question in zip(plan.runs, questions, strict=True):
        refuse_harmful_changes(planned.config, question.config, lambda key: key[0] == "params")
        sections = {key[0] for key in changed_keys(planned.config, question.config)}
        # With no queue to wait in and nothing new, the ranks' own checks come just as soon.
        needs_preflight |= not question.config.resources.local or bool(sections & {"params", "resources", "train"})
    answers = ask(questions) if questions and needs_preflight else []
    if new_code:
        plan.code = code_of(questions, answers)
    for index, (planned, question) in enumerate(zip(plan.runs, questions, strict=True)):
        _change(planned, question.config, answers[index] if answers else None)


def _change(planned: PlannedRun, new: Config, answer: Answer | None) -> None:
    if answer:
        # New code may bring new params, at their defaults.
        defaulted = dict(leaves(answer.params)).keys() - dict(leaves(new.params or {})).keys()
        free = {("params", *key) for key in answer.path_keys | defaulted}
        new, planned.samples = completed(new, answer), answer.samples
        refuse_harmful_changes(planned.config, new, lambda key: key in free)
    new.train.check_sizes(planned.samples, new.resources.ranks)
    planned.config = new
    step = planned.status.step if planned.status else planned.checkpoint_step
    if (planned.total_steps or new.train.steps or step) < step:
        raise UserError(
            f"{planned.run.name} is at step {step}, past the new length. Raise train.steps or train.epochs."
        )
