"""The commands that start runs."""

from __future__ import annotations

import json
import re
import signal
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Context, Exit, Option
from typer.core import TyperCommand

from launcher.errors import UserError
from launcher.runs.protocol import EXIT_CTRL_C, EXIT_FAILED

if TYPE_CHECKING:
    from launcher.actions.planning import Plan

RunName = Annotated[str, Argument(metavar="RUN", help="A run directory, or its name under runs/.")]
Words = Annotated[
    list[str] | None,
    Argument(metavar="CONFIG KEY=VALUE", help="A config file or a shipped config's name, then overrides."),
]
Overrides = Annotated[list[str] | None, Argument(metavar="KEY=VALUE", help="Overrides, such as train.workers=8.")]
Nodes = Annotated[str | None, Option(metavar="N|MIN-MAX", help="Nodes to ask for, or a range such as 2-8.")]
Gpus = Annotated[int | None, Option(help="GPUs per node, with one rank on each.")]
Procs = Annotated[int | None, Option(help="Ranks per node, without GPUs.")]
Local = Annotated[bool, Option("--local", help="Run on this machine, in the foreground.")]
Cluster = Annotated[str | None, Option(metavar="NAME|FILE", help="A cluster profile. Default: $LAUNCHER_CLUSTER.")]
Partition = Annotated[str | None, Option(help="The SLURM partition.")]
Time = Annotated[str | None, Option(help="The time limit of each allocation, such as 12:00:00 or 90m.")]
RunDir = Annotated[Path | None, Option(help="The new run's folder. Default: one under runs/.")]
DryRun = Annotated[bool, Option("--dry-run", help="Print the plan and the sbatch script, and start nothing.")]
Follow = Annotated[bool, Option("--follow", help="Show the log until the run ends.")]
NewCode = Annotated[bool, Option("--new-code", help="Use the code as it is today, not the run's copy.")]
Best = Annotated[bool, Option("--best", help="Use the best checkpoint of the run, or of a sweep's best run.")]
Sweep = Annotated[
    list[str] | None,
    Option(metavar="KEY=A,B", help="Make a run per combination, or draw from KEY=loguniform(A,B). Repeatable."),
]
Samples = Annotated[int | None, Option(metavar="N", help="Draw this many runs from the distributions of --sweep.")]
Prune = Annotated[str | None, Option(metavar="KEY", help="Stop a sweep's runs early that are behind in this result.")]
Highest = Annotated[bool, Option("--max", help="The highest value is the best.")]
Lowest = Annotated[bool, Option("--min", help="The lowest value is the best.")]
Pack = Annotated[int | None, Option(metavar="N", help="Put this many runs in one job, which shares out its --gpus.")]
After = Annotated[
    str | None, Option(metavar="RUN", help="Start once this run or sweep has completed. {best} is its best run.")
]
ResumeWith = Annotated[
    str | None,
    Option(metavar="WORDS", help="Added to the command once there is a checkpoint, such as '--load {checkpoint}'."),
]


class RunCommand(TyperCommand):
    """Keeps what follows the first `--` away from the parser."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if "--" not in args and not {"-h", "--help"} & set(args):
            raise UserError("Put -- before the command, as in: launcher run --local -- python train.py")
        end = args.index("--") if "--" in args else len(args)
        ctx.meta["command"] = args[end + 1 :]
        return super().parse_args(ctx, args[:end])

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "-- COMMAND ..."]


def run(
    context: Context,
    overrides: Annotated[
        list[str] | None, Argument(metavar="KEY=VALUE", help="Settings, such as slurm.mem=64G or command.signal=USR1.")
    ] = None,
    nodes: Nodes = None,
    gpus: Gpus = None,
    procs: Procs = None,
    per_node: Annotated[
        bool, Option("--per-node", help="Start the command once per node, for one that starts its own ranks.")
    ] = False,
    resume_with: ResumeWith = None,
    local: Local = False,
    cluster: Cluster = None,
    partition: Partition = None,
    time: Time = None,
    run_dir: RunDir = None,
    sweep: Sweep = None,
    samples: Samples = None,
    prune: Prune = None,
    highest: Highest = False,
    lowest: Lowest = False,
    pack: Pack = None,
    after: After = None,
    dry_run: DryRun = False,
    follow: Follow = False,
) -> None:
    """Start a script of your own, once per rank, on SLURM or with --local.

    In its words, {run}, {code}, {nodes}, {node_rank}, {ranks}, {ranks_per_node}, {master_addr}, {master_port} and
    a swept {KEY} are replaced.
    """
    from launcher.actions.running import plan_run
    from launcher.config.layers import Flags

    flags = Flags(nodes, gpus, procs, local, cluster, partition, time)
    overrides = with_resume_words(overrides, resume_with) + _sweep_settings(sweep, prune, highest, lowest, pack)
    plan = plan_run(context.meta["command"], overrides, flags, run_dir, sweep or (), per_node, after, samples)
    _start(plan, dry_run, follow)


def submit(
    words: Words = None,
    nodes: Nodes = None,
    gpus: Gpus = None,
    procs: Procs = None,
    local: Local = False,
    cluster: Cluster = None,
    partition: Partition = None,
    time: Time = None,
    run_dir: RunDir = None,
    sweep: Sweep = None,
    samples: Samples = None,
    prune: Prune = None,
    highest: Highest = False,
    lowest: Lowest = False,
    pack: Pack = None,
    after: After = None,
    dry_run: DryRun = False,
    follow: Follow = False,
) -> None:
    """Start a Job, on SLURM or with --local."""
    from launcher.actions.planning import plan_submit
    from launcher.config.layers import Flags

    flags = Flags(nodes, gpus, procs, local, cluster, partition, time)
    config, overrides = _config_and_overrides(words)
    overrides += _sweep_settings(sweep, prune, highest, lowest, pack)
    _start(plan_submit(config, overrides, flags, run_dir, sweep or (), after, samples), dry_run, follow)


def resume(
    run: RunName,
    overrides: Overrides = None,
    nodes: Nodes = None,
    gpus: Gpus = None,
    procs: Procs = None,
    local: Local = False,
    cluster: Cluster = None,
    partition: Partition = None,
    time: Time = None,
    from_step: Annotated[int | None, Option(help="Go on from this step's checkpoint, in a new run.")] = None,
    resume_with: ResumeWith = None,
    run_dir: RunDir = None,
    new_code: NewCode = False,
    dry_run: DryRun = False,
    follow: Follow = False,
) -> None:
    """Continue a run, or what is unfinished of a sweep."""
    from launcher.actions.resuming import plan_branch, plan_resume
    from launcher.config.layers import Flags

    flags = Flags(nodes, gpus, procs, local, cluster, partition, time)
    overrides = with_resume_words(overrides, resume_with)
    if from_step is not None:
        plan = plan_branch(run, from_step, overrides, flags, run_dir, new_code)
    elif run_dir:
        raise UserError("--run-dir names the new run that --from-step makes. Add --from-step, or drop --run-dir.")
    else:
        plan = plan_resume(run, overrides, flags, new_code)
    _start(plan, dry_run, follow)


def rerun(
    run: RunName,
    overrides: Overrides = None,
    nodes: Nodes = None,
    gpus: Gpus = None,
    procs: Procs = None,
    local: Local = False,
    cluster: Cluster = None,
    partition: Partition = None,
    time: Time = None,
    run_dir: RunDir = None,
    after: After = None,
    dry_run: DryRun = False,
    follow: Follow = False,
) -> None:
    """Start a new run from step 0, with another's code, config and resources."""
    from launcher.actions.rerunning import plan_rerun
    from launcher.config.layers import Flags

    flags = Flags(nodes, gpus, procs, local, cluster, partition, time)
    _start(plan_rerun(run, overrides or (), flags, run_dir, after), dry_run, follow)


def evaluate(
    run: Annotated[
        str, Argument(metavar="RUN|CHECKPOINT", help="A run, for its newest checkpoint, or a checkpoint file.")
    ],
    overrides: Overrides = None,
    nodes: Nodes = None,
    gpus: Gpus = None,
    procs: Procs = None,
    local: Local = False,
    cluster: Cluster = None,
    partition: Partition = None,
    time: Time = None,
    run_dir: RunDir = None,
    new_code: NewCode = False,
    best: Best = False,
    after: After = None,
    dry_run: DryRun = False,
) -> None:
    """Validate a run's weights without training; print a table and write JSON."""
    from launcher.actions.resuming import plan_eval
    from launcher.config.layers import Flags

    flags = Flags(nodes, gpus, procs, local, cluster, partition, time)
    plan = plan_eval(run, overrides or (), flags, run_dir, new_code, after, best)
    _start(plan, dry_run, follow=plan.runs[0].wait is None)  # a wait may take days


def sync(
    run: RunName,
    overrides: Annotated[
        list[str] | None, Argument(metavar="loggers=[...]", help="Other loggers than the run's own.")
    ] = None,
) -> None:
    """Give a run's loggers what they have not had yet."""
    from launcher.actions import loggers

    outcomes = loggers.sync(run, overrides or ())
    for name, error in outcomes:
        print(f"{name} is behind: {error}" if error else f"{name} is up to date.")
    raise Exit(EXIT_FAILED if any(error for _, error in outcomes) else 0)


def create(words: Words = None, run_dir: RunDir = None) -> None:
    """Make a run for `worker` without starting it, and print its folder."""
    from launcher.actions import scripting

    print(scripting.create(*_config_and_overrides(words), run_dir=run_dir))


def worker(run: RunName) -> None:
    """Be one rank of your own srun or torchrun."""
    from launcher.actions.resuming import refuse_command
    from launcher.job.trainer import Trainer

    refuse_command(run, "worker")
    Trainer(run)()


def with_resume_words(overrides: list[str] | None, words: str | None) -> list[str]:
    as_text = [] if words is None else [f"command.resume_with={json.dumps(words, ensure_ascii=False)}"]
    return [*(overrides or ()), *as_text]


def mode_of(highest: bool, lowest: bool) -> Literal["min", "max"] | None:
    if highest and lowest:
        raise UserError("--max and --min say the opposite. Give one of them.")
    return "max" if highest else "min" if lowest else None


def _sweep_settings(
    sweep: list[str] | None, prune: str | None, highest: bool, lowest: bool, pack: int | None
) -> list[str]:
    """The overrides that these options stand for."""
    if prune is not None and not sweep:
        raise UserError("--prune compares the runs of a sweep. Add --sweep, or drop --prune.")
    if (mode := mode_of(highest, lowest)) and prune is None:
        raise UserError(f"--{mode} gives the direction of --prune. Add --prune KEY, or drop --{mode}.")
    if prune == "" or (pack is not None and pack < 1):
        raise UserError("--prune needs the name of a result." if prune == "" else f"--pack {pack}: give 1 or more.")
    settings = {"prune.key": prune, "prune.mode": mode, "resources.pack": pack}
    return [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in settings.items() if value is not None]


def _config_and_overrides(words: list[str] | None) -> tuple[str, list[str]]:
    from launcher.cli.text import warn
    from launcher.config.files import DEFAULT_CONFIG

    if words and (
        not re.match(r"[\w.-]+=", words[0]) or (words[0].endswith((".yaml", ".yml")) and Path(words[0]).is_file())
    ):
        return words[0], words[1:]
    warn(f"No config given, so this is {DEFAULT_CONFIG}.")
    return DEFAULT_CONFIG, words or []


def _start(plan: Plan, dry_run: bool, follow: bool) -> None:
    from launcher.actions import launching
    from launcher.cli import live, text, views

    for note in plan.notes:
        print(note)
    if not plan.runs:
        return
    print(views.plan(plan), flush=True)
    for warning in plan.warnings:
        text.warn(f"Warning: {warning}")
    if dry_run:
        print("", *([] if plan.is_local else launching.scripts(plan)), "Dry run: nothing was started.", sep="\n")
        return
    runs, interrupted = [planned.run for planned in plan.runs], False
    if plan.is_local:
        with live.LocalDisplay() as display:
            interrupted = launching.run_here(plan, display.showing) == signal.SIGINT
    else:
        print(views.queued(plan, launching.submit_to_slurm(plan)), flush=True)
        if not follow:
            return
        live.follow(runs)
    code = live.print_outcome(plan.folder, runs)
    raise Exit(EXIT_CTRL_C if interrupted and code else code)
