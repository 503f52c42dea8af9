"""What this machine and its cluster offer, and what the site's settings mean for a run."""

import platform
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from launcher.actions import launching
from launcher.actions.drafts import draft
from launcher.actions.planning import Plan, PlannedRun
from launcher.config.layers import Flags
from launcher.config.overrides import parse_overrides
from launcher.config.tree import Tree
from launcher.errors import UserError
from launcher.runs.directory import Run
from launcher.runs.finding import RUNS
from launcher.slurm import commands
from launcher.slurm.site import Finding, describe_site
from launcher.slurm.status import await_end


def findings(flags: Flags) -> list[Finding]:
    from launcher.job.probe import describe_torch

    return [
        ("Python", f"{platform.python_version()} at {sys.executable}"),
        *describe_torch(),
        *describe_site(flags.partition),
    ]


def test_all_reduce(flags: Flags, say: Callable[[str], None]) -> tuple[bool, str]:
    """Trains a one-number job by the very path that real runs take."""
    values = {"job": "launcher.job.probe:Probe", "train": {"steps": 1}, "recovery": {"max_failures": 1}}
    resources = draft(Tree(values), [], flags).config.resources
    if resources.is_a_range:
        raise UserError(f"--nodes {resources.nodes}: the test needs one number of nodes. Give one.")
    ranks = resources.ranks
    sizes = parse_overrides({"train.batch_size": ranks, "params.ranks": ranks, "slurm.time": 10})
    unwatched = parse_overrides({"loggers": [], "notify.mail": None, "notify.command": None})  # a profile may have them
    config = draft(Tree(values), [*sizes, *unwatched], flags).config
    RUNS.mkdir(exist_ok=True)
    run = Run(Path(tempfile.mkdtemp(prefix="doctor-", dir=RUNS)).resolve())
    try:
        [job_id] = launching.submit_to_slurm(Plan(run.path, [PlannedRun(run, config)]))
    except commands.SlurmError:
        run.path.rmdir()
        raise
    say(f"\nQueued an all-reduce test on {ranks} ranks as job {job_id}. Waiting for it.")
    if (status := await_end(run)).state != "completed":
        problem = status.failure.message if status.failure else status.detail
        return False, f"The test {status.state}: {problem}\nIts logs are in {run.path}."
    nodes = ", ".join(commands.node_names(str(status.history.attempts[-1].nodes)))
    shutil.rmtree(run.path, ignore_errors=True)
    return True, f"Passed: {ranks} ranks on {nodes} agreed on the sum, and the run directory is shared."
