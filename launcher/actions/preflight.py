"""Runs the checks that need the job's code, in a process of their own, so that `submit` imports none of it."""

import os
import pickle
import subprocess
import sys
from collections.abc import Sequence

from launcher.config.interpreter import search_path
from launcher.config.preflight import PreflightReply, PreflightRequest
from launcher.errors import UserError

# Short-lived and nearly all imports, which are a third quicker without the garbage collector.
_PROGRAM = "import gc; gc.disable(); from launcher.training.preflight import main; main()"


def run_preflight(requests: Sequence[PreflightRequest]) -> list[PreflightReply]:
    command = [sys.executable, "-B", "-P", "-c", _PROGRAM]
    done = subprocess.run(command, input=pickle.dumps(requests), stdout=subprocess.PIPE, env=os.environ | search_path())
    if done.returncode or not done.stdout:
        raise UserError(
            f"Python ended with code {done.returncode} while importing {requests[0].config.job}. "
            "Try importing it yourself."
        )
    result = pickle.loads(done.stdout)
    if isinstance(result, UserError):
        raise result
    return result
