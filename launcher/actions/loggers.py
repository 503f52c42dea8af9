"""Checks a config's loggers before anything is queued, and catches up those that were left behind."""

import functools
import os
import subprocess
from pathlib import Path

from launcher.actions.drafts import Draft, draft_from_stored
from launcher.config.interpreter import search_path
from launcher.config.layers import Flags
from launcher.config.overrides import Overrides, parse_overrides
from launcher.config.secrets import secrets_in, without_secrets
from launcher.errors import UserError
from launcher.runs.deliveries import logger_folders, read_delivery
from launcher.runs.finding import find_runs
from launcher.runs.snapshot import SameSnapshots
from launcher.slurm.status import statuses
from launcher.supervisor.claims import refuse_if_live
from launcher.supervisor.loggers import Loggers, logger_command


class LoggerCheck:
    """Checks a config's loggers, and that a new run with loggers or a notice would store no key or token."""

    def __init__(self, is_new: bool) -> None:
        self._is_new = is_new
        self._objection = functools.cache(_objection)  # the runs of a sweep mostly share their loggers and their code
        self._snapshots = SameSnapshots()

    def __call__(self, draft: Draft, code: Path | None) -> None:
        tree, config = draft
        for key in secrets_in(config.model_dump(mode="json")) if config.loggers or config.notify.command else ():
            if not self._is_new and key[0] not in ("loggers", "notify"):
                continue  # the run has it already, and perhaps cannot change it
            raise tree.error(
                key,
                "this seems to hold a key, token or password, which would be stored in the run directory. "
                "Export it in your shell instead: the job inherits the variables.",
            )
        for index, entry in enumerate(config.loggers):
            command = logger_command(entry, code and self._snapshots.first_like(code))
            if problem := self._objection(command, **({} if config.resources.local else config.slurm.env)):
                raise tree.error(("loggers", index), problem)


def check_loggers(drafts: list[Draft], code: Path | None = None, is_new: bool = True) -> None:
    check = LoggerCheck(is_new)
    for draft in drafts:
        check(draft, code)


def sync(name: str | Path, overrides: Overrides) -> list[tuple[str, str | None]]:
    """Gives the loggers of runs that are not live what they lack. Returns each one's run and name, and its error."""
    changes, outcomes = parse_overrides(overrides), []
    if other := next((each.key for each in changes if each.key != "loggers"), None):
        raise UserError(f"{other}: sync trains nothing, so it takes only loggers=[...].")
    found = statuses(find_runs(name))
    for status in found:
        refuse_if_live(status)
    for status in found:
        run, attempts = status.run, status.history.attempts
        draft = draft_from_stored(run.config(), run.config_file(), changes, Flags())
        if not (entries := draft.config.loggers):
            raise UserError(f"{run.name} has no loggers. Name one, as in: launcher sync {name} 'loggers=[wandb]'")
        check_loggers([draft], run.code(), is_new=False)
        Loggers(run, entries).close(attempts[-1].action if attempts else None, seconds=None)
        for folder in logger_folders(run, [entry.name for entry in entries]):
            outcomes.append((f"{run.name}: {folder.name}", read_delivery(folder).error))
    return outcomes


def _objection(command: tuple[str, ...], /, **variables: str) -> str | None:
    """From a process of its own, so that `submit` imports none of the user's code."""
    environment = os.environ | variables | search_path() | {"PYTHONDONTWRITEBYTECODE": "1"}
    done = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode == 0:
        return None
    return without_secrets(done.stderr.strip().rpartition("\n")[2]) or f"it exited with code {done.returncode}."
