"""The arguments and options that several commands have."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, Literal

from typer import Argument, Option

from launcher.errors import UserError

Command = Callable[..., None]

RunName = Annotated[str, Argument(metavar="RUN", help="A run directory, or its name under runs/.")]
Nodes = Annotated[str | None, Option(metavar="N|MIN-MAX", help="Nodes to ask for, or a range such as 2-8.")]
Gpus = Annotated[int | None, Option(help="GPUs per node, with one rank on each.")]
Cluster = Annotated[str | None, Option(metavar="NAME|FILE", help="A cluster profile. Default: $LAUNCHER_CLUSTER.")]
Partition = Annotated[str | None, Option(help="The SLURM partition.")]
Best = Annotated[bool, Option("--best", help="Use the best checkpoint of the run, or of a sweep's best run.")]
Highest = Annotated[bool, Option("--max", help="The highest value is the best.")]
Lowest = Annotated[bool, Option("--min", help="The lowest value is the best.")]


def mode_of(highest: bool, lowest: bool) -> Literal["min", "max"] | None:
    if highest and lowest:
        raise UserError("--max and --min say the opposite. Give one of them.")
    return "max" if highest else "min" if lowest else None


def with_options(**groups: Callable[..., object]) -> Callable[[Command], Command]:
    """In place of each named parameter, the command takes the options of that function, and is given its result."""
    options = {name: inspect.signature(group).parameters for name, group in groups.items()}

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def call(**values: Any) -> None:
            made = {name: groups[name](**{each: values.pop(each) for each in options[name]}) for name in groups}
            command(**values, **made)

        own = [each for name, each in inspect.signature(command).parameters.items() if name not in groups]
        shown = [*own, *(each for group in options.values() for each in group.values())]
        call.__signature__ = inspect.Signature(shown)  # type: ignore[attr-defined]
        call.__annotations__ = {each.name: each.annotation for each in shown}
        return call

    return decorate
