"""Lets a child Python import this launcher."""

import os
from pathlib import Path

_HOME = Path(__file__).parents[2]


def search_path() -> dict[str, str]:
    """The variable with which a child Python finds this launcher, when it is a checkout that may not be installed."""
    entries = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    if _HOME.name.endswith("-packages") or str(_HOME) in entries:
        return {}
    return {"PYTHONPATH": os.pathsep.join([*entries, str(_HOME)])}
