"""Lists the modules that a Python would import from outside its installation: those that the user may edit.

Run as a script, it prints them. That may be with a command's own Python, so it uses the standard library alone.
"""

from __future__ import annotations

import json
import os
import sys
import sysconfig
from importlib import metadata
from importlib.util import find_spec


def is_installed(path: str) -> bool:
    libraries = tuple(f"{sysconfig.get_path(name)}/" for name in ("stdlib", "platstdlib"))
    return "-packages/" in f"{path}/" or f"{path}/".startswith(libraries)


def locate(name: str) -> str | None:
    """The file or folder of a top-level module, which is not imported for this."""
    try:
        spec = find_spec(name)
    except (ImportError, ValueError):
        return None
    if spec is None:
        return None
    return next(iter(spec.submodule_search_locations or []), None) or spec.origin


def editable_modules() -> dict[str, str]:
    """By name: what is in the folders of PYTHONPATH and .pth files, and what `pip install -e` has linked."""
    names: set[str] = set()
    for folder in sys.path:
        if os.path.isdir(folder) and os.access(folder, os.R_OK) and not is_installed(folder):
            names.update(name.partition(".")[0] for name in os.listdir(folder))
    for package in metadata.distributions():
        if '"editable": true' in (package.read_text("direct_url.json") or ""):
            names.update((package.read_text("top_level.txt") or "").split())
            names.add(package.metadata["Name"].lower().replace("-", "_"))
    places = {name: locate(name) for name in sorted(names - {"launcher", "__pycache__"}) if name.isidentifier()}
    return {name: path for name, path in places.items() if path and os.path.exists(path) and not is_installed(path)}


if __name__ == "__main__":
    del sys.path[0]  # this file's own folder
    found = {"editable": editable_modules(), "missing": [name for name in sys.argv[1:] if not locate(name)]}
    print(f"\n{json.dumps(found)}")
