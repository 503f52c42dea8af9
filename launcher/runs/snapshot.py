"""A copy of the user's code, so that later edits do not reach a run that is already queued."""

import hashlib
import json
import os
import platform
import shutil
import subprocess
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from launcher.runs import redirect
from launcher.runs.files import Record, write_json
from launcher.runs.sources import Sources


def describe_environment(folder: Path) -> Record:
    """The commit of the code in `folder`, and the versions of everything installed."""

    def git(*words: str) -> str | None:
        if not shutil.which("git"):
            return None
        done = subprocess.run(["git", "-C", folder, *words], capture_output=True, text=True, check=False)
        return done.stdout.strip() if done.returncode == 0 else None

    commit = git("rev-parse", "HEAD")
    packages = {str(package.name): package.version for package in metadata.distributions()}
    return {
        "commit": commit,
        "uncommitted_changes": bool(git("status", "--porcelain", "--untracked-files=no")) if commit else None,
        "python": platform.python_version(),
        "packages": dict(sorted(packages.items())),
    }


def take_snapshot(sources: Sources, folder: Path) -> None:
    folder.mkdir()
    for name, path in sources.files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, folder / name)
        if os.access(path, os.X_OK):
            (folder / name).chmod(path.stat().st_mode & 0o777 | 0o700)
    # So that `Path(__file__).parent / "data"` leads where it did. A link to the run's own home would make a circle.
    for name, path in sources.links.items():
        if not folder.is_relative_to(path.resolve()):
            with suppress(OSError):  # a copy is there, or the file system has no links
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).symlink_to(path)
    origins = {"copies": sources.copies, "editable": sources.editable, "remarks": sources.remarks}
    write_json(folder / redirect.ORIGINS, origins, durable=False)
    home = next(iter(sources.files.values()), Path.cwd() / "_").parent
    write_json(folder / ".environment.json", describe_environment(home), durable=False)


def remarks_on(code: Path) -> list[str]:
    """The notes on code that a snapshot could not copy."""
    try:
        return json.loads((code / redirect.ORIGINS).read_bytes())["remarks"]
    except FileNotFoundError:
        return []


class SameSnapshots:
    """Gives one folder for all the snapshots that hold the same code, as those of a sweep do."""

    def __init__(self) -> None:
        self._by_inode: dict[tuple[int, int], Path] = {}
        self._by_content: dict[bytes, Path] = {}

    def first_like(self, code: Path) -> Path:
        try:
            mark = (code / ".environment.json").stat()
        except FileNotFoundError:
            return code
        if (inode := (mark.st_dev, mark.st_ino)) not in self._by_inode:  # linked copies need not be read
            self._by_inode[inode] = self._by_content.setdefault(_digest(code), code)
        return self._by_inode[inode]


def _digest(code: Path) -> bytes:
    digest = hashlib.sha256()
    for path in sorted(code.rglob("*.py")):
        if path.is_file():
            digest.update(bytes(path.relative_to(code)) + hashlib.sha256(path.read_bytes()).digest())
    return digest.digest()


def link_or_copy(source: str | Path, target: str | Path) -> None:
    """Makes a hard link, or else a copy. It is for files that never change in place: checkpoints and snapshots."""
    try:
        os.link(Path(source).resolve(), target)
    except OSError:
        shutil.copyfile(source, target)


def share_snapshot(source: Path, target: Path) -> None:
    shutil.copytree(
        source, target, symlinks=True, copy_function=link_or_copy, ignore=shutil.ignore_patterns("__pycache__")
    )
