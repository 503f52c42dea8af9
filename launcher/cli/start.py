"""The commands that start runs."""

import json
import os
import re
import signal
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from typer import Argument, Context, Exit, Option, Typer
from typer.core import TyperCommand

from launcher.cli import live, views
from launcher.cli.options import Best, Cluster, Gpus, Highest, Lowest, Nodes, Partition, RunName, mode_of, with_options
from launcher.cli.text import warn
from launcher.errors import UserError
from launcher.runs.finding import RUNS
from launcher.runs.protocol import EXIT_CTRL_C, EXIT_FAILED

if TYPE_CHECKING:
    from launcher.actions.planning import Plan
    from launcher.config.layers import Flags

app = Typer()

Words = Annotated[
    list[str] | None,
    Argument(metavar="CONFIG KEY=VALUE", help="A config file or a shipped config's name, then overrides."),
]
Overrides = Annotated[list[str] | None, Argument(metavar="KEY=VALUE", help="Settings, such as slurm.mem=64G.")]
RunDir = Annotated[Path | None, Option(help="The new run's folder. Default: one under runs/.")]
DryRun = Annotated[bool, Option("--dry-run", help="Print the plan and the sbatch script, and start nothing.")]
Follow = Annotated[bool, Option("--follow", help="Show the log until the run ends.")]
NewCode = Annotated[bool, Option("--new-code", help="Use the code as it is today, not the run's copy.")]
PerNode = Annotated[bool, Option("--per-node", help="Start the command once per node, if it starts its own ranks.")]
After = Annotated[
    str | None, Option(metavar="RUN", help="Start once this run or sweep has completed. {best} is its best run.")
]
ResumeWith = Annotated[
    str | None,
    Option(metavar="WORDS", help="Added to the command once there is a checkpoint, such as '--load {checkpoint}'."),
]


class Sweep(NamedTuple):
    axes: list[str]
    samples: int | None
    settings: list[str]  # the overrides that its other options stand for


def _flags(
    nodes: Nodes = None,
    gpus: Gpus = None,
    procs: Annotated[int | None, Option(help="Ranks per node, without GPUs.")] = None,
    local: Annotated[bool, Option("--local", help="Run on this machine, in the foreground.")] = False,
    cluster: Cluster = None,
    partition: Partition = None,
    time: Annotated[str | None, Option(help="The time limit of each allocation, such as 12:00:00 or 90m.")] = None,
) -> "Flags":
    from launcher.config.layers import Flags

    return Flags(nodes, gpus, procs, local, cluster, partition, time)


def _sweep(
    sweep: Annotated[
        list[str] | None,
        Option(metavar="KEY=A,B", help="Make a run per combination, or draw from KEY=loguniform(A,B). Repeatable."),
    ] = None,
    samples: Annotated[
        int | None, Option(metavar="N", help="Draw this many runs from --sweep's distributions.")
    ] = None,
    prune: Annotated[str | None, Option(metavar="KEY", help="Stop the runs that are behind in this result.")] = None,
    highest: Highest = False,
    lowest: Lowest = False,
    pack: Annotated[int | None, Option(metavar="N", help="Put this many runs in one job, to share its --gpus.")] = None,
) -> Sweep:
    if prune is not None and not sweep:
        raise UserError("--prune compares the runs of a sweep. Add --sweep, or drop --prune.")
    if (mode := mode_of(highest, lowest)) and prune is None:
        raise UserError(f"--{mode} gives the direction of --prune. Add --prune KEY, or drop --{mode}.")
    if prune == "" or (pack is not None and pack < 1):
        raise UserError("--prune needs the name of a result." if prune == "" else f"--pack {pack}: give 1 or more.")
    return Sweep(sweep or [], samples, _with(None, {"prune.key": prune, "prune.mode": mode, "resources.pack": pack}))


class _Start(TyperCommand):
    """Answers an option of sbatch with the setting that stands for it."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except Exception as error:  # where NoSuchOption is defined depends on typer's version
            from launcher.config.schema import Slurm

            option = error.option_name if type(error).__name__ == "NoSuchOption" else ""  # type: ignore[attr-defined]
            if (key := option.lstrip("-").replace("-", "_")) in Slurm.model_fields:
                raise UserError(f"There is no option {option}. Give it as a setting: slurm.{key}=VALUE") from None
            raise


class _RunCommand(_Start):
    """Keeps what follows the first `--` away from the parser. `verify` may have a config instead."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if "--" in args:
            args, ctx.meta["command"] = args[: args.index("--")], args[args.index("--") + 1 :]
        elif self.name == "run" and not {"-h", "--help"} & set(args):
            raise UserError("Put -- before the command, as in: launcher run --local -- python train.py")
        return super().parse_args(ctx, args)

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        last = "-- COMMAND ..." if self.name == "run" else "(CONFIG | -- COMMAND ...)"
        return [*super().collect_usage_pieces(ctx), last]


@app.command(cls=_RunCommand)
@with_options(flags=_flags, sweep=_sweep)
def run(
    context: Context,
    flags: "Flags",
    sweep: Sweep,
    overrides: Overrides = None,
    per_node: PerNode = False,
    resume_with: ResumeWith = None,
    run_dir: RunDir = None,
    after: After = None,
    dry_run: DryRun = False,
    follow: Follow = False,
) -> None:
    """Start a script of your own, once per rank, on SLURM or with --local.

    In its words, {run}, {code}, {nodes}, {node_rank}, {ranks}, {ranks_per_node}, {master_addr}, {master_port} and
    a swept {KEY} are replaced.
    """
    from launcher.actions.running import plan_run

    overrides = _with(overrides, {"command.resume_with": resume_with}) + sweep.settings
    plan = plan_run(context.meta["command"], overrides, flags, run_dir, sweep.axes, per_node, after, sweep.samples)
    _start(plan, dry_run, follow)


@app.command(cls=_Start)
@with_options(flags=_flags, sweep=_sweep)
def submit(
    flags: "Flags",
    sweep: Sweep,
    words: Words = None,
    run_dir: RunDir = None,
    after: After = None,
    dry_run: DryRun = False,
    follow: Follow = False,
) -> None:
    """Start a Job, on SLURM or with --local."""
    from launcher.actions.planning import plan_submit

    config, overrides = _config_and_overrides(words)
    plan = plan_submit(config, overrides + sweep.settings, flags, run_dir, sweep.axes, after, sweep.samples)
    _start(plan, dry_run, follow)


@app.command(cls=_RunCommand)
@with_options(flags=_flags)
def verify(
    context: Context,
    flags: "Flags",
    words: Overrides = None,
    steps: Annotated[int, Option(min=3, help="How many of the run's first steps to compare.")] = 40,
    per_node: PerNode = False,
    resume_with: ResumeWith = None,
) -> None:
    """Check that stops and a kill change no bit of a Job's or a command's saved state."""
    from launcher.actions import verifying
    from launcher.actions.planning import new_folder, plan_submit
    from launcher.actions.running import plan_run

    folder = new_folder(None, RUNS, "verify")
    configs = [word for word in words or () if "=" not in word or os.path.isfile(word)]
    overrides = [word for word in words or () if word not in configs and not word.startswith("loggers")]
    overrides = _with(overrides, {"loggers": [], "command.resume_with": resume_with})
    if "command" in context.meta and not configs:
        plan = plan_run(context.meta["command"], overrides, flags, folder, per_node=per_node)
    elif "command" not in context.meta and len(configs) == 1 and not (per_node or resume_with):
        plan = plan_submit(configs[0], overrides, flags, folder)
    else:
        raise UserError(
            "Give one config, or a command after --, as in: launcher verify --local -- python train.py. "
            "--per-node and --resume-with are for a command."
        )
    for warning in plan.warnings:
        warn(f"Warning: {warning}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it cleans up
    verdict = verifying.verify(plan, steps, warn)
    print(verdict.text)
    raise Exit(0 if verdict.is_same else EXIT_FAILED)


@app.command(cls=_Start)
@with_options(flags=_flags)
def resume(
    run: RunName,
    flags: "Flags",
    overrides: Overrides = None,
    from_step: Annotated[int | None, Option(help="Go on from this step's checkpoint, in a new run.")] = None,
    resume_with: ResumeWith = None,
    run_dir: RunDir = None,
    new_code: NewCode = False,
    dry_run: DryRun = False,
    follow: Follow = False,
) -> None:
    """Continue a run, or what is unfinished of a sweep."""
    from launcher.actions.resuming import plan_branch, plan_resume

    overrides = _with(overrides, {"command.resume_with": resume_with})
    if from_step is not None:
        plan = plan_branch(run, from_step, overrides, flags, run_dir, new_code)
    elif run_dir:
        raise UserError("--run-dir names the new run that --from-step makes. Add --from-step, or drop --run-dir.")
    else:
        plan = plan_resume(run, overrides, flags, new_code)
    _start(plan, dry_run, follow)


@app.command(cls=_Start)
@with_options(flags=_flags)
def rerun(
    run: RunName,
    flags: "Flags",
    overrides: Overrides = None,
    run_dir: RunDir = None,
    after: After = None,
    dry_run: DryRun = False,
    follow: Follow = False,
) -> None:
    """Start a new run from step 0, with another's code, config and resources."""
    from launcher.actions.rerunning import plan_rerun

    _start(plan_rerun(run, overrides or (), flags, run_dir, after), dry_run, follow)


@app.command("eval", cls=_Start)
@with_options(flags=_flags)
def evaluate(
    run: Annotated[str, Argument(metavar="RUN|CHECKPOINT", help="A run, for its newest checkpoint, or a file.")],
    flags: "Flags",
    overrides: Overrides = None,
    run_dir: RunDir = None,
    new_code: NewCode = False,
    best: Best = False,
    after: After = None,
    dry_run: DryRun = False,
) -> None:
    """Validate a run's weights without training; print a table and write JSON."""
    from launcher.actions.resuming import plan_eval

    plan = plan_eval(run, overrides or (), flags, run_dir, new_code, after, best)
    _start(plan, dry_run, follow=plan.runs[0].wait is None)  # a wait may take days


@app.command()
def sync(
    run: RunName,
    overrides: Annotated[list[str] | None, Argument(metavar="loggers=[...]", help="Others than its own.")] = None,
) -> None:
    """Give a run's loggers what they have not had yet."""
    from launcher.actions import loggers

    outcomes = loggers.sync(run, overrides or ())
    for name, error in outcomes:
        print(f"{name} is behind: {error}" if error else f"{name} is up to date.")
    raise Exit(EXIT_FAILED if any(error for _, error in outcomes) else 0)


@app.command()
def create(words: Words = None, run_dir: RunDir = None) -> None:
    """Make a run for `worker` without starting it, and print its folder."""
    from launcher.actions import scripting

    print(scripting.create(*_config_and_overrides(words), run_dir=run_dir))


@app.command()
def worker(run: RunName) -> None:
    """Be one rank of your own srun or torchrun."""
    from launcher.actions.resuming import refuse_command
    from launcher.job.trainer import Trainer

    refuse_command(run, "worker")
    Trainer(run)()


def _with(overrides: list[str] | None, options: dict[str, object]) -> list[str]:
    """Adds an override for each option that was given."""
    given = (f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in options.items() if value is not None)
    return [*(overrides or ()), *given]


def _config_and_overrides(words: list[str] | None) -> tuple[str, list[str]]:
    from launcher.config.files import DEFAULT_CONFIG

    if words and (
        not re.match(r"[\w.-]+=", words[0]) or (words[0].endswith((".yaml", ".yml")) and Path(words[0]).is_file())
    ):
        return words[0], words[1:]
    warn(f"No config given, so this is {DEFAULT_CONFIG}.")
    return DEFAULT_CONFIG, words or []


def _start(plan: "Plan", dry_run: bool, follow: bool) -> None:
    from launcher.actions import launching

    for note in plan.notes:
        print(note)
    if not plan.runs:
        return
    print(views.plan(plan), flush=True)
    for warning in plan.warnings:
        warn(f"Warning: {warning}")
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
