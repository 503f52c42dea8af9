"""The command that proves a resume exact for the user's own code."""

import os
import signal
from typing import Annotated, Any

from typer import Argument, Context, Exit, Option
from typer.core import TyperCommand

from launcher.cli.start import (
    Cluster,
    Gpus,
    Local,
    Nodes,
    Partition,
    Procs,
    ResumeWith,
    RunCommand,
    Time,
    with_resume_words,
)
from launcher.errors import UserError
from launcher.runs.protocol import EXIT_FAILED


class VerifyCommand(RunCommand):
    """It takes a command after `--`, or else a config."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, args) if "--" in args else TyperCommand.parse_args(self, ctx, args)

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [*TyperCommand.collect_usage_pieces(self, ctx), "(CONFIG | -- COMMAND ...)"]


def verify(
    context: Context,
    words: Annotated[list[str] | None, Argument(metavar="KEY=VALUE", help="Settings, as for run or submit.")] = None,
    steps: Annotated[int, Option(min=3, help="How many of the run's first steps to compare.")] = 40,
    nodes: Nodes = None,
    gpus: Gpus = None,
    procs: Procs = None,
    per_node: Annotated[bool, Option("--per-node", help="Start the command once per node.")] = False,
    resume_with: ResumeWith = None,
    local: Local = False,
    cluster: Cluster = None,
    partition: Partition = None,
    time: Time = None,
) -> None:
    """Check that stops and a kill change no bit of a Job's or a command's saved state."""
    from launcher.actions import verifying
    from launcher.actions.planning import new_folder, plan_submit
    from launcher.actions.running import plan_run
    from launcher.cli.text import warn
    from launcher.config.layers import Flags
    from launcher.runs.finding import RUNS

    flags, folder = Flags(nodes, gpus, procs, local, cluster, partition, time), new_folder(None, RUNS, "verify")
    configs = [word for word in words or () if "=" not in word or os.path.isfile(word)]
    overrides = [word for word in words or () if word not in configs and not word.startswith("loggers")]
    overrides = with_resume_words([*overrides, "loggers=[]"], resume_with)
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
