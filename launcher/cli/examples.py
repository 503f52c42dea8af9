"""The command that gives the examples to someone who has only the installed package."""

import shutil
from pathlib import Path
from typing import Annotated

from typer import Argument

from launcher.errors import UserError


def examples(folder: Annotated[Path, Argument(help="A new folder.")] = Path("examples")) -> None:
    """Copy the example scripts to a folder."""
    from launcher.config.files import SHIPPED

    if folder.exists():
        raise UserError(f"{folder} exists already. Name a new folder.")
    shutil.copytree(SHIPPED.with_name("examples"), folder, ignore=shutil.ignore_patterns("__pycache__"))
    print(*sorted(folder.iterdir()), sep="\n")
