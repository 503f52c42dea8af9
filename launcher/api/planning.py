"""Turns a command into a checked plan. Nothing is written or queued here."""

import os
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from launcher.api.layers import Flags, combinations, resolve, stack, stored
from launcher.backends.claims import refuse_if_live
from launcher.backends.status import Status, status_of, statuses
from launcher.config.changes import changed_keys, refuse_harmful_changes
from launcher.config.checks import Answer, Question, ask
from launcher.config.files import load_config
from launcher.config.scaling import scaled
from launcher.config.schema import Config
from launcher.config.tree import Tree
from launcher.config.validation import absolute
from launcher.errors import UserError, suggestion
from launcher.runs.directory import RUNS, SWEEP_FILE, Run, find_runs, locate
from launcher.runs.snapshot import code_files

_NODE_LOCAL = ("/tmp/", "/var/tmp/", "/dev/shm/", "/run/", "/local/", "/scratch/local/")


@dataclass
class PlannedRun:
    run: Run
    config: Config
    samples: int | None = None
    status: Status | None = None  # of a run that exists
    checkpoint: Path | None = None  # to start a new run from
    checkpoint_step: int = 0
    parent: Run | None = None  # whose code a new run shares
    scaling: str | None = None

    @property
    def total_steps(self) -> int | None:
        return None if self.config.validation.only else self.config.train.total_steps(self.samples)


@dataclass
class Plan:
    folder: Path  # the run's, or the sweep's
    runs: list[PlannedRun]
    code: dict[str, Path] | None = None  # files to snapshot; None keeps the code that the runs have
    notes: list[str] = field(default_factory=list)

    @property
    def is_sweep(self) -> bool:
        return self.runs[0].run.path != self.folder

    @property
    def is_local(self) -> bool:
        return self.runs[0].config.resources.local

    @property
    def warnings(self) -> list[str]:
        if self.is_local or not f"{self.folder}/".startswith(_NODE_LOCAL):
            return []
        return [
            f"{self.folder} looks node-local, and the nodes must all see it. "
            "If they do not, choose --run-dir on a shared file system."
        ]


def plan_submit(
    config: str | Path, overrides: Sequence[str], flags: Flags, run_dir: str | Path | None, sweeps: Sequence[str] = ()
) -> Plan:
    base, variants = load_config(config), combinations(sweeps)
    name = str(config).removesuffix(".yaml").removesuffix(".yml")
    folder = _new_folder(run_dir, RUNS, Path(name).name if Path(config).is_file() else name)
    shared = stack(base, overrides, flags, is_new=True)
    trees = [stack(shared, variant, Flags(), is_new=False) if variant else shared for variant in variants]
    if len({tree.get(("resources", "local")) for tree in trees}) > 1:
        raise UserError("--sweep resources.local: a sweep runs either here or on SLURM. Submit two.")
    questions = [Question(tree, resolve(tree)) for tree in trees]
    answers = ask(questions)
    plan = Plan(folder, [], _code(answers))
    for index, (variant, question, answer) in enumerate(zip(variants, questions, answers, strict=True)):
        label = _plain(
            "_".join(word.rpartition("=")[0].rpartition(".")[2] + "=" + word.rpartition("=")[2] for word in variant)
        )
        path = folder / f"{index:0{len(str(len(variants) - 1))}}-{label}" if sweeps else folder
        resolved, scaling = scaled(_completed(question.config, answer))
        plan.runs.append(_checked(PlannedRun(Run(path), resolved, answer.samples, scaling=scaling)))
    return plan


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
    folder = _new_folder(run_dir, RUNS, f"{parent.name}-from-{step}")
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
    from launcher.config.validation import parse
    from launcher.training.weights import read_checkpoint

    checkpoint, state = read_checkpoint(name)
    parent = Run(checkpoint.parents[1]) if (checkpoint.parents[1] / "config.json").is_file() else None
    old = parent.config() if parent else parse(Config, state["config"])
    tree = stack(stored(old, checkpoint), [*overrides, "validation.only=true"], flags, is_new=False)
    question = Question(tree, resolve(tree), parent.code() if parent and not new_code else None, is_new=False)
    [answer] = ask([question])
    home = parent.path / "evals" if parent and os.access(parent.path, os.W_OK) else RUNS
    folder = _new_folder(run_dir, home, f"eval-step-{state['step']}")
    planned = PlannedRun(
        Run(folder),
        _completed(question.config, answer),
        checkpoint=checkpoint,
        checkpoint_step=state["step"],
        parent=parent,
    )
    return Plan(folder, [planned], None if question.code else _code([answer]))


def _resume_question(run: Run, old: Config, overrides: Sequence[str], flags: Flags, new_code: bool) -> Question:
    tree: Tree = stack(stored(old, run.path / "config.json"), overrides, flags, is_new=False)
    return Question(tree, resolve(tree), None if new_code else run.code(), False, run.path, old.params or {})


def _apply_changes(plan: Plan, questions: list[Question], new_code: bool) -> None:
    changed = [
        {key[0] for key in changed_keys(planned.config, question.config)}
        for planned, question in zip(plan.runs, questions, strict=True)
    ]
    for planned, question in zip(plan.runs, questions, strict=True):
        refuse_harmful_changes(planned.config, question.config, lambda key: key[0] == "params")
    answers: Sequence[Answer | None] = [None] * len(questions)
    # With no queue to wait in, the ranks' own checks come just as soon.
    if questions and (
        new_code or not questions[0].config.resources.local or any(keys & {"params", "resources"} for keys in changed)
    ):
        answers = found = ask(questions)
        plan.code = _code(found) if new_code else None
    for planned, question, answer in zip(plan.runs, questions, answers, strict=True):
        new = question.config
        if answer:
            new, planned.samples = _completed(new, answer), answer.samples
            # New code may bring new params, at their defaults.
            free = {("params", *key) for key in answer.path_keys}
            refuse_harmful_changes(planned.config, new, lambda key: key in free or question.tree.get(key, free) is free)  # noqa: B023
        planned.config = new
        _checked(planned)
        step = planned.status.step if planned.status else planned.checkpoint_step
        if (planned.total_steps or new.train.steps or step) < step:
            raise UserError(
                f"{planned.run.name} is at step {step} already, past the new length. Raise train.steps or train.epochs."
            )


def _completed(config: Config, answer: Answer) -> Config:
    resources = config.resources
    if resources.local and resources.gpus is None and resources.procs is None and config.train.device != "cpu":
        resources = resources.model_copy(update={"gpus": answer.local_gpus or None})
    if resources.local and config.train.device != "cpu":
        wanted = resources.gpus or (resources.ranks if config.train.device == "cuda" else 0)
        if wanted > answer.local_gpus:
            raise UserError(
                f"The run needs {wanted} GPU(s), but torch can use {answer.local_gpus} on this machine. "
                "Ask for fewer, use --procs for CPU ranks, or set train.device=cpu."
            )
    return config.model_copy(update={"params": answer.params, "resources": resources})


def _checked(planned: PlannedRun) -> PlannedRun:
    planned.config.train.check_sizes(planned.samples, planned.config.resources.ranks)
    return planned


def _code(answers: Sequence[Answer]) -> dict[str, Path]:
    return code_files(answers[-1].sources + [source for answer in answers for source in answer.sources[:1]])


def _plain(text: str) -> str:
    return re.sub(r"[^\w.=+-]+", "-", text).strip("-.")[:80]


def _new_folder(given: str | Path | None, home: Path, name: str) -> Path:
    if given is None:
        stem = f"{_plain(name) or 'run'}-{time.strftime('%Y%m%d-%H%M%S')}"
        paths = (home.resolve() / (f"{stem}-{number}" if number > 1 else stem) for number in count(1))
        folder = next(path for path in paths if not path.exists())
    else:
        folder = absolute(given, Path.cwd()).resolve()
    if match := re.search(r"[\x00-\x1f\x7f]", str(folder)):
        raise UserError(
            f"--run-dir: {str(folder)!r} has the control character {match[0]!r} in it. Choose another path."
        )
    if (folder / "config.json").is_file() and (folder / "events").is_dir():
        refuse_if_live(status_of(Run(folder)))
        raise UserError(
            f"{folder} holds a run already. Continue it with `launcher resume`, or choose another --run-dir."
        )
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"--run-dir: {folder} exists and is not an empty folder. Choose another path.")
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise UserError(f"Cannot create {folder}: {existing} is not a writable folder. Choose another --run-dir.")
    return folder
