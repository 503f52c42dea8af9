"""Brings back what the first release left in a user's folder, which release-1/site keeps."""

import os
import pickle
import pickletools
import shutil
import sys
from pathlib import Path

RELEASE = "7bb19ae7232dd05efaa56f9c0c1302c0db29b0b2"
STORED = Path(__file__).with_name("release-1")

# The folder and the Python that the stored files name.
FOLDER, PYTHON = Path("/tmp/launcher-example"), "/opt/example/bin/python"


def finding(code):
    """The environment in which Python imports launcher from `code`."""
    return os.environ | {"PYTHONPATH": str(code)}


def copy_site(target):
    """A copy that names its own place and this Python."""
    shutil.copytree(STORED / "site", target, ignore=shutil.ignore_patterns(".keep"))
    for path in target.rglob("*"):
        if path.suffix == ".pkl":
            path.write_bytes(_moved_pickle(path.read_bytes(), target))
        elif path.suffix in (".sh", ".json", ".jsonl"):
            path.write_text(path.read_text().replace(str(FOLDER), str(target)).replace(PYTHON, sys.executable))
    return target


def _moved_pickle(data, target):
    """Changes strings alone. Loading and dumping it would put today's names in place of the release's."""
    operations = list(pickletools.genops(data))
    ends = [start for _, _, start in operations[1:]] + [len(data)]
    moved = b""
    for (operation, value, start), end in zip(operations, ends, strict=True):
        if isinstance(value, str) and FOLDER.name in value:
            # A Path is pickled as its parts, and an absolute part overrides those before it.
            text = (str(target) if value == FOLDER.name else value.replace(str(FOLDER), str(target))).encode()
            moved += pickle.BINUNICODE + len(text).to_bytes(4, "little") + text
        elif operation.name != "FRAME":  # optional, and its length would be wrong
            moved += data[start:end]
    return moved


def queue(cluster, folder, code=None):
    """Queues the stored sbatch script under `folder`, and gives the files its new job id. Returns the id."""
    [script] = folder.rglob("*_submission.sh")
    old = script.name.partition("_")[0]
    search_path = [f"--export=ALL,PYTHONPATH={code}"] if code else []
    new = cluster("sbatch", "--hold", "--parsable", f"--chdir={folder}", *search_path, script)
    for path in list(script.parent.iterdir()):
        path.rename(path.with_name(path.name.replace(old, new)))
    for path in folder.glob("events/submission-*.jsonl"):
        path.write_text(path.read_text().replace(old, new))
    cluster("scontrol", "release", new)
    return new
