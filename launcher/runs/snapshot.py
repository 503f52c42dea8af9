"""A copy of the job's code, so that later edits do not reach a run that is already queued."""

import os
import platform
import shutil
import subprocess
from collections.abc import Iterable, Iterator
from importlib import metadata
from pathlib import Path

from launcher.errors import UserError
from launcher.runs.directory import SWEEP_FILE
from launcher.runs.files import Record, write_json

MAX_BYTES = 50 * 2**20
MAX_RESOURCE_BYTES = 2**20

_CODE = {".py", ".so"}
# Small files that code tends to read from beside itself.
_RESOURCES = {
    ".yaml",
    ".yml",
    ".json",
    ".toml",
    ".txt",
    ".cfg",
    ".ini",
    ".proto",
    ".c",
    ".cc",
    ".cpp",
    ".cu",
    ".cuh",
    ".h",
}


def code_files(sources: Iterable[Path]) -> dict[str, Path]:
    """The files to copy, by their path in the snapshot. A source is a module, a package, or `folder/*`."""
    files: dict[str, Path] = {}
    size = 0
    for source in sources:
        for path in [source] if source.is_file() else _walk(source.parent if source.name == "*" else source):
            name = str(path.relative_to(source.parent))
            if name not in files:
                files[name] = path
                size += path.stat().st_size
            if size > MAX_BYTES:
                raise UserError(
                    f"The code in {source} is over {MAX_BYTES >> 20} MB, too much to copy into every run "
                    f"(the largest file so far is {max(files.values(), key=lambda file: file.stat().st_size)}). "
                    "Put the job in a folder of its own, or install its large parts as a package."
                )
    return files


def _walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    real = folder.resolve()
    if real in above or not os.access(folder, os.R_OK | os.X_OK):
        return
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            continue
        if path.is_dir():
            if _holds_code(path):
                yield from _walk(path, (*above, real))
        elif path.is_file() and os.access(path, os.R_OK):
            small = path.stat().st_size <= MAX_RESOURCE_BYTES
            if path.suffix in _CODE or (path.suffix in _RESOURCES and small):
                yield path


def _holds_code(folder: Path) -> bool:
    """Whether Python could import from it. That leaves out data, environments and runs."""
    if not folder.name.isidentifier() or not os.access(folder, os.R_OK | os.X_OK):
        return False
    if any((folder / mark).exists() for mark in ("pyvenv.cfg", "conda-meta", "events/heartbeat", SWEEP_FILE)):
        return False
    return any(folder.glob("*.py")) or any(folder.glob("*/__init__.py"))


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


def take_snapshot(files: dict[str, Path], environment: Record, folder: Path) -> None:
    folder.mkdir()
    for name, path in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, folder / name)
    write_json(folder / ".environment.json", environment, durable=False)


def link_or_copy(source: str | Path, target: str | Path) -> None:
    """For files that are never changed in place: checkpoints and snapshots."""
    try:
        os.link(Path(source).resolve(), target)
    except OSError:
        shutil.copyfile(source, target)


def share_snapshot(source: Path, target: Path) -> None:
    shutil.copytree(source, target, copy_function=link_or_copy, ignore=shutil.ignore_patterns("__pycache__"))
