"""Tells the user that a run has ended, by mail or by a command. A failure to do so changes nothing else.

Mail is switched on only as the run ends, since `--mail-type` would also report requeues.
"""

import logging
import os
import subprocess
import tempfile

from launcher.config.schema import Notify
from launcher.config.secrets import without_secrets
from launcher.runs import protocol
from launcher.runs.directory import Run
from launcher.runs.protocol import Failure
from launcher.supervisor.allocation import Allocation
from launcher.supervisor.decision import Decision
from launcher.supervisor.processes import kill_group
from launcher.supervisor.states import FINAL_STATES

COMMAND_SECONDS = 60

log = logging.getLogger(__name__)


def notify(
    run: Run, wanted: Notify, decision: Decision, failure: Failure | None, allocation: Allocation | None
) -> None:
    """Sends what `wanted` asks for, unless the run will come back by itself or someone has stopped it."""
    could_not_requeue = decision.action == "stop" and decision.note is not None
    if decision.action not in ("finish", "fail") and not could_not_requeue:
        return
    if wanted.mail and allocation:
        allocation.mail_at_end(wanted.mail)
    if wanted.command:
        state = FINAL_STATES[decision.action]
        why = failure.first_line if failure else decision.note
        text = f"{run.name} has {state}" + (f": {why}" if why else ".")
        variables = {protocol.NOTICE_RUN: str(run.path), protocol.NOTICE_STATE: state}
        variables[protocol.NOTICE_TEXT] = without_secrets(text).replace("\0", "")[:1000]
        try:
            _call(run, wanted.command, variables)
        except OSError as error:
            log.warning("notify.command could not be run: %s", error)


def _call(run: Run, line: str, variables: dict[str, str]) -> None:
    environment = {name: value for name, value in os.environ.items() if name not in protocol.RANK_VARIABLES}
    with tempfile.TemporaryFile() as output:  # what it leaves in the background would hold a pipe open
        process = subprocess.Popen(
            ["bash", "-c", line],
            env=environment | variables,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            outcome = f"exited with code {process.wait(COMMAND_SECONDS)}"
        except subprocess.TimeoutExpired:
            kill_group(process)
            outcome = f"was ended after {COMMAND_SECONDS} s"
        output.seek(0)
        printed = output.read(2**16).decode(errors="replace")
    with (path := run.logs / "notify.log").open("a") as file:
        file.write(f"{without_secrets(printed)}notify.command {outcome}.\n")
    if process.returncode:
        log.warning("notify.command %s. See %s.", outcome, path)
