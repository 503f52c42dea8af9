"""The commands: parse, call, print. Each imports its actions when it runs, so that `status` starts quickly."""

import io
import os
import sys
from typing import Annotated

import typer

from launcher import __version__
from launcher.cli import inspect, results, start
from launcher.errors import UserError
from launcher.runs.protocol import EXIT_BAD_USAGE, EXIT_CTRL_C

app = typer.Typer(
    help="Train a PyTorch model on SLURM or a workstation, and end with the same weights whatever interrupts it.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for module in (start, inspect, results):
    app.registered_commands += module.app.registered_commands


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"launcher {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a login node's locale may be plain ASCII
    try:
        app(prog_name="launcher")
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(EXIT_BAD_USAGE)
    except KeyboardInterrupt:
        sys.exit(EXIT_CTRL_C)
    except BrokenPipeError:  # as in `launcher logs RUN | head`
        os._exit(0)
    except OSError as error:
        if error.filename is None:
            raise
        print(f"Error: {error.filename}: {error.strerror}. Check the path and its permissions.", file=sys.stderr)
        sys.exit(EXIT_BAD_USAGE)
