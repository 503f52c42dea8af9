"""Runs slurm.setup in the batch script, and tells the supervisor what came of it.

A line that fails does not end the job, since many are harmless: `module purge` with nothing loaded, say.
"""

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence

from launcher.config.schema import Config
from launcher.runs.protocol import PYTHON_BEFORE_SETUP, SETUP_FAILED

IMPORT_SECONDS = 120

_CAN_RUN_A_JOB = "import importlib.util, launcher.job.trainer, launcher.runs.protocol; "
_CAN_RUN_A_JOB += "assert importlib.util.find_spec('torch')"


def watched(lines: Sequence[str]) -> list[str]:
    if not lines:
        return []
    return [
        f'export {PYTHON_BEFORE_SETUP}="$(command -v python3)" {SETUP_FAILED}=',
        f"""launcher_note() {{ {SETUP_FAILED}+="$1"$'\\n'; }}""",
        # What fails inside a sourced file is that file's own business.
        """trap '[[ ${#BASH_SOURCE[@]} -gt 1 ]] || launcher_note "$(sed -n "${LINENO}p" "$0")"' ERR""",
        *map(_with_chain_noted, lines),
        "trap - ERR",
    ]


def _with_chain_noted(line: str) -> str:
    """The trap does not see `a` fail in `a && b`. If `a` is a test, that is no failure."""
    if "&&" not in line or "\n" in line or line.endswith("\\") or line.lstrip().startswith(("[", "test ", "command ")):
        return line
    noted = f"{line} || launcher_note {shlex.quote(line)}"
    is_valid = subprocess.run(["/bin/bash", "-n", "-c", noted], capture_output=True).returncode == 0
    return noted if is_valid else line


def after_setup(config: Config) -> tuple[Config, list[str]]:
    """The config with the Python that slurm.setup has activated, if it can run the job; and remarks for `status`."""
    failed = dict.fromkeys(os.environ.get(SETUP_FAILED, "").splitlines())
    remarks = [f"slurm.setup failed at `{line.strip()}`, and the run went on" for line in failed]
    python = shutil.which("python3")
    was_activated = python not in (None, os.environ.get(PYTHON_BEFORE_SETUP, python))
    if config.command or config.slurm.python or not (python and was_activated):
        return config, remarks
    if os.path.dirname(python := os.path.abspath(python)) == os.path.dirname(sys.executable):
        return config, remarks
    if _can_run_a_job(python):
        site = config.slurm.model_copy(update={"python": shlex.quote(python)})
        return config.model_copy(update={"slurm": site}), [*remarks, f"the ranks use {python}, from slurm.setup"]
    lack = f"slurm.setup activated {python}, which lacks launcher or torch, so the ranks use {sys.executable}"
    return config, [*remarks, f"{lack}. Install them there, or set slurm.python"]


def _can_run_a_job(python: str) -> bool:
    try:
        done = subprocess.run([python, "-P", "-c", _CAN_RUN_A_JOB], capture_output=True, timeout=IMPORT_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return False
    return done.returncode == 0
