"""Chooses the files of a snapshot: the code is copied, and what lies beside it is linked."""

import os
import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from launcher.errors import UserError
from launcher.runs.directory import SWEEP_FILE, is_run

MAX_BYTES = 50 * 2**20
MAX_RESOURCE_BYTES = 2**20
MAX_LINKS = 1000  # for each folder; one with more holds data
MAX_SEARCH = 2000  # entries of a folder to look at, for a sign of code

_CODE = {".py", ".so", ".sh"}
# Small files that code tends to read from beside itself.
_RESOURCES = {".yaml", ".yml", ".json", ".toml", ".txt", ".cfg", ".ini", ".proto", ".gin"}
_RESOURCES |= {".c", ".cc", ".cpp", ".cu", ".cuh", ".h"}
_CONFIG_FOLDERS = ("conf", "config", "configs", "cfg")
# How code or a config names a module: `import x`, `from x`, `"x"` or `x.y`.
_MENTION = re.compile(rb"""(?:\b(?:import|from|-m) +|["'])(\w+)|\b(\w+)(?=[.:]\w)""")


class TooMuchCode(UserError):
    pass


@dataclass
class Sources:
    """What goes into a snapshot. `files` and `links` go by their path in it."""

    files: dict[str, Path] = field(default_factory=dict)
    links: dict[str, Path] = field(default_factory=dict)
    copies: dict[str, str] = field(default_factory=dict)  # this and the next are for `Redirect`
    editable: dict[str, str] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)  # on code that is not copied
    size: int = 0

    def add(self, source: Path, name: str) -> None:
        """Copies a file or a folder to `name`, which may be `.`. Of two files for one place, the first stays."""
        files, links, size = {}, {}, self.size
        for path, is_copied in [(source, True)] if source.is_file() else _walk(source):
            place = os.path.normpath(name / path.relative_to(source))
            if not is_copied:
                links[place] = path
            elif place not in self.files:
                files[place] = path
                size += path.stat().st_size
            if size > MAX_BYTES:
                raise TooMuchCode(
                    f"The code in {source} is over {MAX_BYTES >> 20} MB, too much to copy into every run "
                    f"(the largest file so far is {max(files.values(), key=lambda file: file.stat().st_size)}). "
                    "Put your code in a folder of its own, or install its large parts as a package."
                )
        self.files, self.links, self.size = self.files | files, links | self.links, size
        self.copies.setdefault(str(source.parent.resolve() / source.name), name)

    def add_if_small(self, source: Path, name: str) -> None:
        try:
            self.add(source, name)
        except TooMuchCode:
            self.remarks.append(f"{source} is too large to copy, so edits to it reach the run")

    def add_mentioned(self, modules: Mapping[str, str], text: str) -> None:
        """Adds those of the top-level `modules` that `text` or the code so far names, since it may import them late."""
        read: set[Path] = set()
        left, names = dict(modules), _mentions(text.encode(errors="replace"))
        while left:
            for path in set(self.files.values()) - read:
                read.add(path)
                if path.suffix in (".py", ".sh", ".yaml", ".yml"):
                    names |= _mentions(path.read_bytes())
            if not (mentioned := sorted(names & left.keys())):
                break
            for name in mentioned:
                self._add_module(name, Path(left.pop(name)))

    def _add_module(self, name: str, path: Path) -> None:
        if path.is_dir() and not _holds_code(path):
            return
        path = path.parent.resolve() / path.name
        self.editable[name] = str(path.parent)
        if not any(file.is_relative_to(path) for file in self.files.values()):
            self.add_if_small(path, f"{self.place_for(path.parent)}/{path.name}")

    def place_for(self, folder: Path) -> str:
        """Where the copy of a folder belongs: inside that of a folder above it, or else in a place of its own."""
        for original, name in self.copies.items():
            if folder.is_relative_to(original):
                return os.path.normpath(name / folder.relative_to(original))
        return f".elsewhere{folder}"


def job_sources(sources: Iterable[Path], modules: Mapping[str, str], config_text: str) -> Sources:
    """The snapshot of a Job. A source is a module, a package or `folder/*`; all go into one folder for sys.path."""
    found = Sources()
    for source in sources:
        found.add(*((source.parent, ".") if source.name == "*" else (source, source.name)))
    found.add_mentioned(modules, config_text)
    return found


def _mentions(text: bytes) -> set[str]:
    return {(first or second).decode() for first, second in _MENTION.findall(text)}


def _walk(folder: Path, above: tuple[Path, ...] = (), is_config: bool = False) -> Iterator[tuple[Path, bool]]:
    """Each file to copy, with True, and each file or folder to link, with False."""
    real = folder.resolve()
    if real in above or not os.access(folder, os.R_OK | os.X_OK):
        return
    others = []
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or not os.access(path, os.R_OK):
            continue
        if not path.is_dir():
            small = path.suffix in _RESOURCES and path.stat().st_size <= MAX_RESOURCE_BYTES
            if path.is_file() and (path.suffix in _CODE or small):
                yield path, True
            else:
                others.append(path)
        elif is_apart(path):
            continue
        elif is_config or path.name in _CONFIG_FOLDERS:
            yield from _walk(path, (*above, real), is_config=True)
        elif _holds_code(path):
            yield from _walk(path, (*above, real))
        else:
            others.append(path)
    if len(others) <= MAX_LINKS:
        yield from ((path, False) for path in others)


def is_apart(folder: Path) -> bool:
    """Whether it is an environment, a run or a cache, which are neither the user's code nor their data."""
    marks = ("pyvenv.cfg", "conda-meta", SWEEP_FILE)
    return folder.name == "__pycache__" or is_run(folder) or any(os.path.exists(folder / mark) for mark in marks)


def _holds_code(folder: Path) -> bool:
    """Whether Python could import from it."""
    entries = islice(entries_under(folder, importable_only=True), MAX_SEARCH)
    return folder.name.isidentifier() and any(entry.name.endswith(".py") for entry in entries)


def entries_under(top: Path, importable_only: bool = False) -> Iterator[os.DirEntry[str]]:
    """All entries below `top`, nearest first, so that a caller can give up on a large folder.

    It enters no folder that is hidden, a link, or set apart by `is_apart`.
    """
    folders = deque([top])
    while folders:
        folder = folders.popleft()
        if not os.access(folder, os.R_OK | os.X_OK) or (folder != top and is_apart(folder)):
            continue
        with os.scandir(folder) as entries:
            for entry in entries:
                yield entry
                may_enter = entry.name.isidentifier() if importable_only else not entry.name.startswith(".")
                if may_enter and entry.is_dir(follow_symlinks=False):
                    folders.append(Path(entry.path))
