"""Starting and following runs of the puppet, and of other commands."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import launcher
from launcher.actions import launching
from launcher.actions.drafts import draft
from launcher.actions.planning import Plan, PlannedRun
from launcher.config.layers import Flags
from launcher.config.overrides import parse_overrides
from launcher.config.tree import Tree
from launcher.runs.directory import Run

PUPPET = Path(__file__).with_name("puppet.py")


def submit_puppet(run, *overrides, **flags):
    """Queues a Job's run whose ranks are puppets, without the preflight's import of torch. Returns the job id."""
    values = {"job": "none:None", "slurm": {"python": shlex.join([sys.executable, "-u", str(PUPPET)])}}
    config = draft(Tree(values), parse_overrides(overrides), Flags(**flags)).config
    launching.submit_to_slurm(Plan(run, [PlannedRun(Run(run), config)]))
    return launcher.status(run)["job_id"]


def start_run(run, *words, **options):
    """`launcher run --local` in the run's parent folder, which must exist."""
    command = [sys.executable, "-m", "launcher", "run", "--local", "--run-dir", run, *words]
    defaults = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "cwd": run.parent}
    return subprocess.Popen(list(map(str, command)), **defaults | options)


def ending(command):
    output = command.communicate()[0]
    return command.returncode, output


def log_of(run, rank=0):
    path = run / "logs" / f"rank-{rank}.log"
    return path.read_text() if path.exists() else ""


def starts(run):
    """The step from which each attempt went on, by the script's own account."""
    return [int(step) for step in re.findall(r"starting from step (\d+)", log_of(run))]


def reasons(run):
    return [attempt["reason"] for attempt in launcher.status(run)["attempts"]]


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
