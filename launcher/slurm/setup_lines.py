"""Runs slurm.setup in the batch script, and tells the supervisor what came of it.

The first line that fails skips the others. The script then goes on to the supervisor, which records why nothing runs.
"""

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence

from launcher.config.schema import Config
from launcher.config.section import changed
from launcher.errors import UserError
from launcher.runs.protocol import PYTHON_BEFORE_SETUP, SETUP_FAILED

IMPORT_SECONDS = 120

_CAN_RUN_A_JOB = "import importlib.util, launcher.job.trainer, launcher.runs.protocol; "
_CAN_RUN_A_JOB += "assert importlib.util.find_spec('torch')"


def watched(lines: Sequence[str]) -> list[str]:
    if not lines:
        return []
    return [
        f'export {PYTHON_BEFORE_SETUP}="$(command -v python3)" {SETUP_FAILED}=',
        # What fails inside a sourced file is that file's own business.
        f"""trap '[[ ${{#BASH_SOURCE[@]}} -gt 1 ]] || {_giving_up('"$(sed -n "${LINENO}p" "$0")"')}' ERR""",
        "for _ in once; do :",
        *map(_with_chain_noted, lines),
        "done",
        "trap - ERR",
    ]


def _giving_up(quoted_line: str) -> str:
    return f"{{ {SETUP_FAILED}={quoted_line}; break 99; }}"


def _with_chain_noted(line: str) -> str:
    """The trap does not see `a` fail in `a && b`. If `a` is a test, that is no failure."""
    if "&&" not in line or "\n" in line or line.endswith("\\") or line.lstrip().startswith(("[", "test ", "command ")):
        return line
    noted = f"{line} || {_giving_up(shlex.quote(line))}"
    is_valid = subprocess.run(["/bin/bash", "-n", "-c", noted], capture_output=True).returncode == 0
    return noted if is_valid else line


def after_setup(config: Config) -> tuple[Config, list[str]]:
    """The config with the Python that slurm.setup has activated, and remarks for `status`. Raises `UserError`."""
    if line := os.environ.get(SETUP_FAILED, "").strip():
        raise UserError(
            f"slurm.setup failed at `{line}`, so nothing was started. The job's log has its output. "
            "Mend the line, or end it with `|| true` if it may fail, and resume."
        )
    python = shutil.which("python3")
    was_activated = python not in (None, os.environ.get(PYTHON_BEFORE_SETUP, python))
    if config.command or config.slurm.python or not (python and was_activated):
        return config, []
    if os.path.dirname(python := os.path.abspath(python)) == os.path.dirname(sys.executable):
        return config, []
    if _can_run_a_job(python):
        return changed(config, {"slurm.python": shlex.quote(python)}), [f"the ranks use {python}, from slurm.setup"]
    raise UserError(
        f"slurm.setup activated {python}, which lacks torch or what launcher needs. Install launcher there, or resume "
        f"with slurm.python={shlex.quote(sys.executable)} to use the Python that submitted the run."
    )


def _can_run_a_job(python: str) -> bool:
    try:
        done = subprocess.run([python, "-P", "-c", _CAN_RUN_A_JOB], capture_output=True, timeout=IMPORT_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return False
    return done.returncode == 0
