"""What a run that was started with `--after` waits for. The record goes once the wait is over."""

import functools
import os
import shutil
from pathlib import Path
from typing import Any, Literal

import msgspec

from launcher.config.placeholders import BEST
from launcher.config.secrets import texts_in, with_texts
from launcher.errors import UserError
from launcher.runs.adoption import adopt_checkpoint
from launcher.runs.directory import Run, read_versioned
from launcher.runs.files import Record, write_json
from launcher.runs.snapshot import share_snapshot
from launcher.runs.workspace import inherit_writes


class Heir(msgspec.Struct, frozen=True):
    """An evaluation or a rerun of a run that has yet to complete, and that may change or be chosen until then."""

    run: str  # may stand for the best one
    settings: dict[str, Any]  # those that were copied, from that run or from the sweep's first
    code: str | None  # the name of its snapshot then; None for an heir with code of its own
    checkpoint: Literal["last", "best"] | None  # to evaluate


class Wait(msgspec.Struct, frozen=True):
    folder: str  # of the run or sweep
    identities: dict[str, str | None]  # of its runs, by path
    heir: Heir | None = None

    @property
    def stand_in(self) -> str:
        """What a waiting run's config has in place of the best run's path."""
        return f"{self.folder}/{BEST}"

    def best(self) -> Run:
        from launcher.runs.results import best_run  # too slow to import for `status`

        return best_run(self.runs) if self.is_for_sweep else self.runs[0]

    @property
    def name(self) -> str:
        return os.path.basename(self.folder)

    @property
    def is_for_sweep(self) -> bool:
        return self.folder not in self.identities

    @property
    def runs(self) -> list[Run]:
        return [Run(Path(path)) for path in self.identities]


def write_wait(run: Run, wait: Wait) -> None:
    write_json(run.wait_file, {"format": 1, **msgspec.to_builtins(wait)})


def read_wait(run: Run) -> Wait | None:
    if not run.wait_file.exists():
        return None
    record = read_versioned(run.wait_file)
    if old := record.get("evaluation"):  # as earlier releases stored it
        record["heir"] = old | {"settings": {"params": old["params"]}, "checkpoint": "best" if old["best"] else "last"}
    return msgspec.convert(record, Wait)


def end_wait(run: Run, wait: Wait, submission: int) -> None:
    """Takes what the run has waited for, and removes the record. It is safe to call again after a kill."""
    best = functools.cache(wait.best)
    config = stored = read_versioned(run.config_file())
    if any(wait.stand_in in text for _, text in texts_in(config)):
        config = with_texts(config, lambda text: text.replace(wait.stand_in, str(best().path)))
    if heir := wait.heir:
        parent = best() if heir.run == wait.stand_in else Run(Path(heir.run))
        _inherit_files(run, heir, parent, submission)
        now = read_versioned(parent.config_file())
        config = _with_later_changes(config, heir.settings, {name: now.get(name) for name in heir.settings})
    if config != stored:
        write_json(file := run.config_file(), config)
        if "secrets" in config:
            file.chmod(0o600)
    for awaited in wait.runs:
        inherit_writes(run, awaited)
    run.wait_file.unlink()


def _inherit_files(run: Run, heir: Heir, parent: Run, submission: int) -> None:
    if heir.checkpoint:
        _adopt(run, parent, heir.checkpoint == "best")
    if heir.code not in (None, parent.code().name):
        shutil.rmtree(code := run.code_of(submission), ignore_errors=True)
        share_snapshot(parent.code(), code)


def _adopt(run: Run, parent: Run, takes_best: bool) -> None:
    steps = parent.checkpoint_steps()
    if takes_best:
        best = parent.best_checkpoint.resolve()
        steps = [step for step in steps if parent.checkpoint(step).name == best.name]
    if not steps:
        raise UserError(f"{parent.path} has completed without a {'best ' * takes_best}checkpoint to evaluate.")
    shutil.rmtree(run.checkpoints)
    run.make_folders()
    adopt_checkpoint(run, parent.checkpoint(steps[-1]), steps[-1], with_best=False)


def _with_later_changes(own: Record, before: Record, now: Record) -> Record:
    """`own` with the changes from `before` to `now`, except where it had values of its own."""
    merged = dict(own)
    for name in before | now:
        if all(isinstance(each.get(name), dict) for each in (own, before, now)):
            merged[name] = _with_later_changes(own[name], before[name], now[name])
        elif own.get(name) == before.get(name) and name in now:
            merged[name] = now[name]
        elif own.get(name) == before.get(name):  # a key that is stored only when it is set
            merged.pop(name, None)
    return merged
