"""What a site's settings mean for a run."""

import re
from collections.abc import Iterator

from launcher.slurm import commands

Finding = tuple[str, str]


def describe_site(only_partition: str | None) -> Iterator[Finding]:
    try:
        text = commands.call("scontrol", "show", "config")
    except commands.SlurmError as error:
        yield "SLURM", f"{str(error).rstrip('.')}. Only --local runs will work."
        return
    try:
        partitions = commands.call("scontrol", "--oneliner", "show", "partition", *filter(None, [only_partition]))
    except commands.SlurmError as error:
        yield from explain_site(text, "")
        is_private = re.search(r"^PrivateData\s+= .*partitions", text, re.MULTILINE)
        yield "partitions", "hidden by the site (PrivateData), which is no obstacle" if is_private else str(error)
    else:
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
    for partition in map(commands.parse_fields, partitions_text.splitlines()):
        mode, grace = partition.get("PreemptMode", "OFF"), int(partition.get("GraceTime", 0))
        if not preempts or mode == "OFF":
            meaning = "not preempted"
        elif "SUSPEND" in mode:
            meaning = f"{mode}: a preempted run is paused in memory, and loses nothing"
        else:
            meaning = f"{mode}: a preempted run has {grace + kill_wait} s to save, and comes back by itself"
        yield f"partition {partition['PartitionName']}", f"{meaning}; time limit {partition['MaxTime']}"
