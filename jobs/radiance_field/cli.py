"""The `radiance-field` command."""

import getpass
import os
import shlex
import socket
import sys
from importlib.util import find_spec
from typing import Annotated

import torch
import typer

from jobs.radiance_field.viewer.following import Follower
from launcher import UserError

HOST = "127.0.0.1"

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.callback()
def commands() -> None:
    """Tools for the runs of the radiance field."""


@app.command()
def view(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run directory, or its name under runs/.")],
    port: Annotated[int, typer.Option(min=1, max=65535, help="If it is taken, the next free one is used.")] = 8080,
    device: Annotated[str, typer.Option(help="Where to render, such as cuda.")] = "cpu",
    threads: Annotated[int, typer.Option(min=1, help="For rendering. More than are idle make it far slower.")] = 1,
) -> None:
    """Fly through a run's scene in a browser, while it trains or afterwards."""
    if not find_spec("viser"):
        raise UserError("The viewer needs viser. Install launcher's `viewer` extra, or: pip install viser")
    from jobs.radiance_field.viewer.server import Viewer

    torch.set_num_threads(threads)
    viewer = Viewer(Follower(run, device), HOST, port)
    print(f"Open {viewer.address}")
    print(f"Keep that to yourself. From another machine, first run there:\n  {ssh_line(viewer.port)}")
    print("Ctrl-C ends the viewer, and leaves the run as it is.", flush=True)
    viewer.serve()


def ssh_line(port: int) -> str:
    """A cluster's nodes are reached through the host that their job was submitted from."""
    user, host = getpass.getuser(), socket.gethostname()
    login = os.environ.get("SLURM_SUBMIT_HOST", host)
    jump = ["-J", f"{user}@{login}"] if login != host else []
    return shlex.join(["ssh", "-N", *jump, "-L", f"{port}:{HOST}:{port}", f"{user}@{host}"])


def main() -> None:
    try:
        app(prog_name="radiance-field")
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
