"""Lets a child Python import this launcher, or the copy of it that a submission carries."""

import compileall
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

_HOME = Path(__file__).parents[2]
_copy: ContextVar[Path | None] = ContextVar("copy", default=None)


def search_path() -> dict[str, str]:
    """The variable with which a child Python finds this launcher, which may be a checkout that is not installed."""
    inherited = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    copy, checkout = _copy.get(), None if _HOME.name.endswith("-packages") else _HOME
    entries = dict.fromkeys(str(entry) for entry in (copy, *inherited, checkout) if entry)
    return {"PYTHONPATH": os.pathsep.join(entries)} if entries else {}


@contextmanager
def children_importing(copy: Path | None) -> Iterator[None]:
    """Within it, `search_path` leads to that copy."""
    token = _copy.set(copy)
    try:
        yield
    finally:
        _copy.reset(token)


def can_be_imported_from(folder: Path) -> bool:
    return os.pathsep not in str(folder)  # PYTHONPATH has no way to quote it


def copy_launcher(target: Path, with_jobs: bool = False) -> None:
    """Copies the package with its bytecode, which stays valid since the files keep their times."""
    for name in ("launcher", "jobs") if with_jobs else ("launcher",):
        if not (package := _HOME / name).is_dir():
            continue
        if os.access(package, os.W_OK):  # pip has compiled it, but nothing has compiled all of a checkout
            compileall.compile_dir(package, quiet=2)
        _copy_files(package, target / name)
    if not (target / "launcher" / "configs").exists():  # a checkout has them beside the package
        _copy_files(_HOME / "configs", target / "launcher" / "configs")


def _copy_files(source: Path, target: Path) -> None:
    """Leaves the modes behind, or the copy of a read-only installation could not be deleted."""
    for folder, _, names in os.walk(source):
        (place := target / os.path.relpath(folder, source)).mkdir(parents=True, exist_ok=True)
        for name in names:
            if ".pyc." not in name:  # another process is just writing that
                changed = os.stat(original := f"{folder}/{name}").st_mtime_ns
                os.utime(shutil.copyfile(original, f"{place}/{name}"), ns=(changed, changed))
