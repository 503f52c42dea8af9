"""Checks that a run is still the same: it can be deleted while it is live, and another made under its name."""

import os

from launcher.errors import UserError
from launcher.runs import protocol
from launcher.runs.directory import Run


def identity_at_start(run: Run) -> str | None:
    """The identity of the run that this process was started for."""
    if protocol.RUN_ID in os.environ:
        return os.environ[protocol.RUN_ID] or None
    return run.identity()


def check_identity(run: Run, identity: str | None) -> None:
    if run.identity() != identity:
        raise UserError(f"{run.path} was deleted or replaced by another run while this one was live, so it ends here.")
