"""A copy of the user's code, so that later edits do not reach a run that is already queued."""

import functools
import hashlib
import json
import os
import platform
import shutil
from collections.abc import Collection
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from launcher.runs.as_submitted import LISTING, MODULES, digest_of, is_text
from launcher.runs.files import Record, write_json
from launcher.runs.redirect import ORIGINS
from launcher.runs.sources import Sources, git, tracked_files

ENVIRONMENT = ".environment.json"


def describe_environment(folder: Path, files: Collection[Path]) -> Record:
    """The commit in `folder`, whether it holds these files as they are, and the versions of everything installed."""
    commit, is_changed, untracked = git(folder, "rev-parse", "HEAD") or None, None, []
    if commit:
        top = Path(git(folder, "rev-parse", "--show-toplevel")).resolve()
        names = {str(file.relative_to(top)) for file in map(Path.resolve, files) if file.is_relative_to(top)}
        names -= tracked_files(top)
        # What git ignores is mostly the output of other tools, but Python is never that.
        ignored = git(top, "check-ignore", "-z", "--stdin", given="\0".join(names)).split("\0")
        untracked = sorted(names - {name for name in ignored if not name.endswith(MODULES)})
        is_changed = bool(untracked or git(top, "status", "--porcelain", "--untracked-files=no"))
    packages = {str(package.name): package.version for package in metadata.distributions()}
    return {
        "commit": commit,
        "uncommitted_changes": is_changed,
        "untracked": untracked,
        "python": platform.python_version(),
        "packages": dict(sorted(packages.items())),
    }


def take_snapshot(sources: Sources, folder: Path) -> None:
    folder.mkdir()
    for place, path in sources.files.items():
        (folder / place).parent.mkdir(parents=True, exist_ok=True)
        _copy_no_more_readable(path, folder / place)
    _may_pass.cache_clear()
    # So that `Path(__file__).parent / "data"` leads where it did. A link to the run's own home would make a circle.
    for place, path in sources.links() if sources.has_links else ():
        if not (path.is_dir() and folder.is_relative_to(path.resolve())):
            with suppress(OSError):  # a copy is there, or the file system has no links
                (folder / place).symlink_to(path)
    origins: Record = {"copies": sources.copies, "editable": sources.editable}
    if sources.folder:
        origins |= {"folder": str(sources.folder), "files": list(sources.files)}
        origins |= {"compared": sources.compared, "scripts": sources.scripts, "outputs": sources.outputs}
        origins["time_ns"] = sources.time_ns
        (folder / LISTING).touch(0o600)  # it has the names in closed folders too
        names = {place: f"/{'/'.join(names)}/" for place, (_, names) in sources.listing.items()}
        for place in {".", *(os.path.dirname(each) for each in sources.files)} & sources.listing.keys():
            path, others = sources.listing[place]
            for name in (name for name in others if name[0] == "." and is_text(path / name)):
                names[f"{os.path.normpath(f'{place}/{name}')}/"] = digest_of(path / name)
        (folder / LISTING).write_text(json.dumps(names))
    write_json(folder / ORIGINS, origins, durable=False)
    home = sources.folder or next(iter(sources.files.values()), Path.cwd() / "_").parent
    write_json(folder / ENVIRONMENT, describe_environment(home, sources.files.values()), durable=False)


def _copy_no_more_readable(source: Path, target: Path) -> None:
    """The copy is closed to whoever cannot read the original, or cannot pass the folders above it."""
    target.touch(0o600)
    original, group, real = source.stat(), target.stat().st_gid, source.resolve()
    shutil.copyfile(source, target)
    os.utime(target, ns=(original.st_atime_ns, original.st_mtime_ns))  # by which an edit is told
    others = original.st_mode & 0o5 if _may_pass(real.parent, None) else 0
    members = original.st_mode >> 3 & 0o5 if original.st_gid == group and _may_pass(real.parent, group) else others
    with suppress(PermissionError):  # a file system without modes
        target.chmod(0o600 | (0o100 if os.access(source, os.X_OK) else 0) | members << 3 | others)


@functools.cache
def _may_pass(folder: Path, group: int | None) -> bool:
    """Whether a member of that group, or anybody at all, can get into the folder."""
    found = folder.stat()
    is_open = bool(found.st_mode & (0o010 if found.st_gid == group else 0o001))
    return is_open and (folder == folder.parent or _may_pass(folder.parent, group))


class SameSnapshots:
    """Gives one folder for all the snapshots that hold the same code, as those of a sweep do."""

    def __init__(self) -> None:
        self._by_inode: dict[tuple[int, int], Path] = {}
        self._by_content: dict[bytes, Path] = {}

    def first_like(self, code: Path) -> Path:
        try:
            mark = (code / ENVIRONMENT).stat()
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
        _copy_no_more_readable(Path(source), Path(target))


def share_snapshot(source: Path, target: Path) -> None:
    shutil.copytree(
        source, target, symlinks=True, copy_function=link_or_copy, ignore=shutil.ignore_patterns("__pycache__")
    )
