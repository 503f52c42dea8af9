"""What a run that was started with `--after` waits for. The record goes once the wait is over."""

import os
import shutil
from pathlib import Path
from typing import Any

import msgspec

from launcher.errors import UserError
from launcher.runs.adoption import adopt_checkpoint
from launcher.runs.directory import Run, read_versioned
from launcher.runs.files import Record, write_json
from launcher.runs.snapshot import share_snapshot
from launcher.runs.workspace import inherit_writes


class LateEvaluation(msgspec.Struct, frozen=True):
    """What to evaluate once a run has completed. It may be resumed with other params or code until then."""

    run: str
    best: bool
    params: dict[str, Any]  # that run's, when the evaluation was asked for
    code: str | None  # the name of its snapshot then; None for an evaluation with code of its own


class Wait(msgspec.Struct, frozen=True):
    folder: str  # of the run or sweep
    identities: dict[str, str | None]  # of its runs, by path
    evaluation: LateEvaluation | None = None

    @property
    def name(self) -> str:
        return os.path.basename(self.folder)

    @property
    def runs(self) -> list[Run]:
        return [Run(Path(path)) for path in self.identities]


def write_wait(run: Run, wait: Wait) -> None:
    write_json(run.wait_file, {"format": 1, **msgspec.to_builtins(wait)})


def read_wait(run: Run) -> Wait | None:
    return msgspec.convert(read_versioned(run.wait_file), Wait) if run.wait_file.exists() else None


def end_wait(run: Run, wait: Wait, submission: int) -> None:
    """Takes what an evaluation has waited for, and removes the record. It is safe to call again after a kill."""
    if wait.evaluation:
        _take_what_to_evaluate(run, wait.evaluation, submission)
    for awaited in wait.runs:
        inherit_writes(run, awaited)
    run.wait_file.unlink()


def _take_what_to_evaluate(run: Run, evaluation: LateEvaluation, submission: int) -> None:
    parent = Run(Path(evaluation.run))
    steps = parent.checkpoint_steps()
    if evaluation.best:
        best = parent.best_checkpoint.resolve()
        steps = [step for step in steps if parent.checkpoint(step).name == best.name]
    if not steps:
        raise UserError(f"{parent.path} has completed without a {'best ' * evaluation.best}checkpoint to evaluate.")
    shutil.rmtree(run.checkpoints)
    run.make_folders()
    adopt_checkpoint(run, parent.checkpoint(steps[-1]), steps[-1], with_best=False)
    if evaluation.code not in (None, parent.code().name):
        shutil.rmtree(code := run.code_of(submission), ignore_errors=True)
        share_snapshot(parent.code(), code)
    config = read_versioned(run.config_file())
    config["params"] = _with_later_changes(
        config["params"], evaluation.params, read_versioned(parent.config_file())["params"]
    )
    write_json(run.submission_file(submission, "config.json"), config)


def _with_later_changes(own: Record, before: Record, now: Record) -> Record:
    """`own` with the changes from `before` to `now`, except where it had values of its own."""
    params = dict(own)
    for name, value in now.items():
        if own.get(name) == before.get(name):
            params[name] = value
        elif all(isinstance(each.get(name), dict) for each in (own, before, now)):
            params[name] = _with_later_changes(own[name], before[name], value)
    return params
