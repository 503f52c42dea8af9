"""What this machine and its cluster offer, and what the site's settings mean for a run."""

import platform
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from launcher.api import launching
from launcher.api.layers import Flags, resolve, stack
from launcher.api.planning import Plan, PlannedRun
from launcher.backends import scheduler
from launcher.backends.status import status_of
from launcher.config.tree import Tree
from launcher.runs.directory import RUNS, Run

Finding = tuple[str, str]


def findings(flags: Flags) -> list[Finding]:
    from launcher.training.probe import describe_torch

    return [
        ("Python", f"{platform.python_version()} at {sys.executable}"),
        *describe_torch(),
        *_site(flags.partition),
    ]


def _site(only_partition: str | None) -> Iterator[Finding]:
    try:
        text = scheduler.call("scontrol", "show", "config")
        partitions = scheduler.call("scontrol", "--oneliner", "show", "partition", *filter(None, [only_partition]))
    except scheduler.SlurmError as error:
        yield "SLURM", f"{error} Only --local runs will work."
        return
    yield from explain_site(text, partitions)


def explain_site(config_text: str, partitions_text: str) -> Iterator[Finding]:
    site = dict(re.findall(r"^(\w+)\s+= (.*)$", config_text, re.MULTILINE))
    kill_wait = max(5, int(site["KillWait"].split()[0]))
    yield "SLURM", f"{site['SLURM_VERSION']}, cluster {site['ClusterName']}"
    yield "KillWait", f"{kill_wait} s to finish a step and save after scancel, a requeue or the time limit itself"
    expiry = re.search(r"requeue_delay=(\d+)", site.get("SchedulerParameters", "")) or re.search(
        r"cred_expire=(\d+)", site.get("AuthInfo", "")
    )
    yield "requeue", f"a requeued job waits at least {int(expiry[1]) if expiry else 120} s before it can start again"
    kind = site.get("PreemptType", "(null)")
    preempts = kind not in ("(null)", "preempt/none")
    yield "preemption", f"{kind}, mode {site['PreemptMode']}" if preempts else "off"
    if kind == "preempt/qos":
        yield "", "a QOS may set its own mode and grace time: see `sacctmgr show qos format=name,preemptmode,gracetime`"
    for partition in map(scheduler.parse_fields, partitions_text.splitlines()):
        mode, grace = partition.get("PreemptMode", "OFF"), int(partition.get("GraceTime", 0))
        if not preempts or mode == "OFF":
            meaning = "not preempted"
        elif "SUSPEND" in mode:
            meaning = f"{mode}: a preempted run is paused in memory, and loses nothing"
        else:
            meaning = f"{mode}: a preempted run has {grace + kill_wait} s to save, and comes back by itself"
        yield f"partition {partition['PartitionName']}", f"{meaning}; time limit {partition['MaxTime']}"


def test_all_reduce(flags: Flags, say: Callable[[str], None]) -> tuple[bool, str]:
    """Trains a one-number job by the very path that real runs take."""
    values = {"job": "launcher.training.probe:Probe", "train": {"steps": 1}, "recovery": {"max_failures": 1}}
    tree = stack(Tree(values), [], flags, is_new=True)
    ranks = resolve(tree).resources.ranks
    config = resolve(
        tree.merged(Tree({"train": {"batch_size": ranks}, "params": {"ranks": ranks}, "slurm": {"time": 10}}))
    )
    RUNS.mkdir(exist_ok=True)
    run = Run(Path(tempfile.mkdtemp(prefix="doctor-", dir=RUNS)).resolve())
    try:
        [job_id] = launching.queue(Plan(run.path, [PlannedRun(run, config)]))
    except scheduler.SlurmError:
        run.path.rmdir()
        raise
    say(f"\nQueued an all-reduce test on {ranks} ranks as job {job_id}. Waiting for it.")
    while (status := status_of(run)).is_live:
        time.sleep(2)
    if status.state != "completed":
        problem = status.failure.message if status.failure else status.detail
        return False, f"The test {status.state}: {problem}\nIts logs are in {run.path}."
    nodes = ", ".join(scheduler.call("scontrol", "show", "hostnames", str(status.history.attempts[-1].nodes)).split())
    shutil.rmtree(run.path, ignore_errors=True)
    return True, f"Passed: {ranks} ranks on {nodes} agreed on the sum, and the run directory is shared."
