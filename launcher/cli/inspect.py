"""The commands that look at runs and at the machine."""

import functools
import json
import shutil
import time
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, Typer

from launcher.cli import live, text, views
from launcher.cli.options import Cluster, Gpus, Nodes, Partition, RunName
from launcher.errors import UserError
from launcher.runs.directory import Run, runs_under
from launcher.runs.disk import DiskUse, disk_use
from launcher.runs.finding import RUNS, find_run, find_runs, locate
from launcher.slurm.status import CachedQueue, status_of, statuses

app = Typer()


@app.command()
def status(
    run: Annotated[str | None, Argument(metavar="RUN", help="A run or a sweep. Default: all under runs/.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON: an object for a run, a list for several.")] = False,
    watch: Annotated[bool, Option("--watch", help="Keep it up to date until no run is live.")] = False,
    disk: Annotated[bool, Option("--disk", help="Show what each of several runs takes on the disk.")] = False,
) -> None:
    """Show the state of runs."""
    ask = CachedQueue()

    @functools.lru_cache(maxsize=1)
    def measure(runs: tuple[Run, ...], minute: float) -> list[DiskUse]:
        """It asks about every file, so `--watch` does it only once a minute."""
        return [disk_use(each) for each in runs]

    def look() -> tuple[str, bool]:
        folder = RUNS if run is None else locate(run)
        found = statuses(runs_under(RUNS) if run is None else find_runs(folder), ask)
        single = bool(found) and found[0].run.path == folder
        sizes = measure(tuple(each.run for each in found), time.monotonic() // 60) if single or disk else []
        if as_json:
            records = [each.as_dict() for each in found]
            for record, used in zip(records, sizes, strict=False):
                record["disk"] = used._asdict()
            text = json.dumps(records[0] if single else records, indent=None if watch else 2)
        else:
            text = views.details(found[0], sizes[0]) if single else views.overview(found, folder, sizes)
        return text, any(each.is_live for each in found)

    if watch:
        live.watch(look, redraw=not as_json)
    else:
        print(look()[0])


@app.command()
def logs(
    run: RunName,
    rank: Annotated[int, Option(min=0, help="The rank whose output to show.")] = 0,
    follow: Annotated[bool, Option("--follow", "-f", help="Go on until the run ends, across requeues.")] = False,
) -> None:
    """Show a rank's output."""
    live.print_log(find_run(run), rank, follow)


@app.command()
def stacks(
    run: RunName, rank: Annotated[int | None, Option(min=0, help="Show only this rank. Default: all.")] = None
) -> None:
    """Show where each rank of a running run is in its Python code. The run goes on."""
    from launcher.supervisor.stacks import ask_for_stacks

    found = status_of(find_run(run))
    attempts = found.history.attempts
    if found.state_for_people != "running" or not attempts or attempts[-1].action:
        state = "between attempts" if found.state_for_people == "running" else found.state_for_people
        raise UserError(f"{run} is {state}, so it has no stacks to show.")
    if found.history.submissions[-1].backend == "external":
        raise UserError(f"{run} was not started by launcher, so nothing there takes the request.")
    ranks = attempts[-1].ranks or 1
    if rank is not None and rank >= ranks:
        raise UserError(f"--rank {rank}: {run} has the ranks 0 to {ranks - 1}.")
    tasks = ranks // found.run.config().ranks_per_task
    answers = ask_for_stacks(found.run, attempts[-1].number, tasks)
    print(views.stacks(answers, tasks, rank))
    raise Exit(0 if answers else 1)


@app.command()
def cancel(runs: Annotated[list[str], Argument(metavar="RUN ...", help="Runs or sweeps.")]) -> None:
    """Save and stop runs or sweeps. `resume` continues them."""
    from launcher.actions.control import cancel_live, statuses_of

    found = statuses_of(runs)
    if live := cancel_live(found):
        what = live[0].run.name if len(found) == 1 else f"{len(live)} of {len(found)} runs"
        resume = text.command("resume", locate(runs[0])) if len(runs) == 1 else "launcher resume RUN"
        print(f"Cancelling {what}; whatever is running saves first. To go on: {resume}")
        if suspended := " ".join(str(each.job_id) for each in live if each.is_suspended):
            print(f"A suspended job saves and stops once SLURM lets it go on. To end it unsaved: scancel {suspended}")
    else:
        what = f"{runs[0]} is" if len(runs) == 1 else "they are"
        print(f"Nothing to cancel: {what} {' or '.join(sorted({each.state for each in found}))}.")


@app.command()
def doctor(nodes: Nodes = None, gpus: Gpus = None, cluster: Cluster = None, partition: Partition = None) -> None:
    """Report on torch, CUDA and the site's SLURM settings. With --nodes, also test an all-reduce across nodes."""
    from launcher.actions import doctor
    from launcher.config.layers import Flags

    flags = Flags(nodes=nodes, gpus=gpus, cluster=cluster, partition=partition)
    print(text.table(doctor.findings(flags)), flush=True)
    if nodes is not None:
        passed, message = doctor.test_all_reduce(flags, lambda line: print(line, flush=True))
        print(message)
        raise Exit(0 if passed else 1)


@app.command()
def examples(folder: Annotated[Path, Argument(help="A new folder.")] = Path("examples")) -> None:
    """Copy the example scripts to a folder."""
    from launcher.config.files import SHIPPED

    if folder.exists():
        raise UserError(f"{folder} exists already. Name a new folder.")
    shutil.copytree(SHIPPED.with_name("examples"), folder, ignore=shutil.ignore_patterns("__pycache__"))
    print(*sorted(folder.iterdir()), sep="\n")
