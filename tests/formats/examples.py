"""Brings back what each release left in a user's folder, which release-N/site keeps."""

import os
import shutil
import sys
from pathlib import Path

HERE = Path(__file__).parent
COMMITS = {1: "7bb19ae7232dd05efaa56f9c0c1302c0db29b0b2", 2: "3e0c1979c34b2a422ac844cefafd77f96683fbc5"}

# The folder and the Python that the stored files name.
FOLDER, PYTHON = "/tmp/launcher-example", "/opt/example/bin/python"


def finding(code):
    """The variables with which Python, warm or not, imports launcher from `code`."""
    return {"PYTHONPATH": str(code), "WARM_RELEASE": str(code)}


def copy_site(release, target):
    """A copy that names its own place and this Python."""
    shutil.copytree(HERE / f"release-{release}" / "site", target, symlinks=True, ignore=shutil.ignore_patterns(".keep"))
    for path in list(target.rglob("*")):
        if path.is_symlink():
            destination = os.readlink(path).replace(FOLDER, str(target))
            path.unlink()
            path.symlink_to(destination)
        elif path.suffix in (".sh", ".json", ".jsonl"):
            path.write_text(path.read_text().replace(FOLDER, str(target)).replace(PYTHON, sys.executable))
    return target
