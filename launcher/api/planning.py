"""Turns `submit` into a checked plan. Nothing is written or queued here."""

import os
import re
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from launcher.api.layers import Flags, combinations, resolve, stack
from launcher.backends.claims import refuse_if_live
from launcher.backends.status import Status, status_of
from launcher.config.checks import Answer, Question, ask
from launcher.config.files import load_config
from launcher.config.scaling import scaled
from launcher.config.schema import Config
from launcher.config.validation import absolute
from launcher.errors import UserError
from launcher.runs.directory import RUNS, Run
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
    folder = new_folder(run_dir, RUNS, Path(name).name if Path(config).is_file() else name)
    trees = [stack(base, [*overrides, *variant], flags, is_new=True) for variant in variants]
    if len({tree.get(("resources", "local")) for tree in trees}) > 1:
        raise UserError("--sweep resources.local: a sweep runs either here or on SLURM. Submit two.")
    questions = [Question(tree, resolve(tree)) for tree in trees]
    answers = ask(questions)
    plan = Plan(folder, [], code_of(questions, answers))
    digits = len(str(len(variants) - 1))
    for index, (variant, question, answer) in enumerate(zip(variants, questions, answers, strict=True)):
        label = "_".join(re.sub(r"^[^=]*\.", "", word) for word in variant)  # each key's last part is enough
        path = folder / f"{index:0{digits}}-{_plain(label)}" if sweeps else folder
        resolved, scaling = scaled(completed(question.config, answer))
        resolved.train.check_sizes(answer.samples, resolved.resources.ranks)
        plan.runs.append(PlannedRun(Run(path), resolved, answer.samples, scaling=scaling))
    return plan


def completed(config: Config, answer: Answer) -> Config:
    """With what only the preflight can know: the job's params, and this machine's GPUs."""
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


def code_of(questions: Sequence[Question], answers: Sequence[Answer]) -> dict[str, Path]:
    files = {file for question in questions for file in question.config.named_files()}
    for file in files:
        if twin := next((other for other in files if other.name == file.name and other != file), None):
            raise UserError(f"{file} and {twin} have the same name, so a run could not import both. Rename one.")
    return code_files(dict.fromkeys(source for answer in answers for source in answer.sources))


def _plain(text: str) -> str:
    return re.sub(r"[^\w.=+-]+", "-", text).strip("-.")[:80]


def new_folder(given: str | Path | None, home: Path, name: str) -> Path:
    if given is None:
        # The random end keeps apart runs that are submitted in the same second.
        folder = home.resolve() / f"{_plain(name) or 'run'}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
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
