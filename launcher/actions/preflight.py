"""Runs the checks that need the job's code, in a process of their own, so that `submit` imports none of it."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain

from launcher.config.interpreter import search_path
from launcher.config.preflight import PreflightReply, PreflightRequest
from launcher.errors import UserError
from launcher.runs.snapshot import SameSnapshots
from launcher.supervisor.processes import kill_group

# Short-lived and nearly all imports, which are a third quicker without the garbage collector.
_PROGRAM = "import gc; gc.disable(); from launcher.job.preflight import main; main()"


def run_preflight(requests: Iterable[PreflightRequest]) -> list[PreflightReply]:
    first = next(others := iter(requests))
    code, reply = _run(chain([first], others))
    if code or not reply:
        raise UserError(f"Python ended with code {code} while importing {first.config.job}. Try importing it yourself.")
    result = pickle.loads(reply)
    if isinstance(result, UserError):
        raise result
    return result


def _run(requests: Iterable[PreflightRequest]) -> tuple[int, bytes]:
    """Importing a job may start processes, such as a Manager. They would hold a pipe open, and must end with it."""
    command = [sys.executable, "-B", "-P", "-c", _PROGRAM]
    snapshots = SameSnapshots()  # or a sweep's code would be imported once for each run
    with tempfile.TemporaryFile() as pickles, tempfile.TemporaryFile() as reply:
        for request in requests:  # one by one, so that the process never holds a whole sweep
            pickle.dump(replace(request, code=request.code and snapshots.first_like(request.code)), pickles)
        pickles.seek(0)
        environment = os.environ | search_path()
        process = subprocess.Popen(command, stdin=pickles, stdout=reply, env=environment, start_new_session=True)
        try:
            process.wait()
        finally:
            kill_group(process)
        reply.seek(0)
        return process.returncode, reply.read()
