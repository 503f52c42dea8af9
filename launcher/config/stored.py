"""Reads a config that a launcher has stored, which may have been a newer one."""

from pathlib import Path
from typing import Any

from pydantic import ValidationError

from launcher.config.schema import Config
from launcher.config.section import dotted
from launcher.config.validation import parse
from launcher.errors import UserError


def read_stored(values: dict[str, Any], source: Path) -> Config:
    """Parses a stored config. It refuses an unknown setting, since a run without it could end with other weights."""
    try:
        return parse(Config, values)
    except ValidationError as failure:
        error = failure.errors()[0]
    raise UserError(
        f"{source} has {dotted(error['loc'])}={error['input']!r:.60}, which this launcher does not know. "
        "A newer one has stored it, unless the file was edited. Upgrade launcher."
    )
