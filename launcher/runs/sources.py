"""Chooses the files of a snapshot.

It holds the Python, shell, YAML and TOML files, and every other small text file that git tracks or that the command or
the code names.
"""

import os
import re
import shutil
import subprocess
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

from launcher.runs.as_submitted import CODE, MODULES
from launcher.runs.directory import HOME, SWEEP_FILE, is_run

MAX_TEXT_BYTES = 2**20  # a corpus or a table is text too, and a script names it just as it names its config

_NAME = re.compile(r"[\w.-]*\w")
# How code or a config names a module: `import x`, `from x`, `"x"` or `x.y`.
_MODULE = re.compile(r"""(?:\b(?:import|from|-m) +|["'])(\w+)|\b(\w+)(?=[.:]\w)""")


@dataclass
class Sources:
    """What goes into a snapshot. A place is a path in it."""

    files: dict[str, Path] = field(default_factory=dict)  # by place
    copies: dict[str, str] = field(default_factory=dict)  # the place of each file or folder that was added
    editable: dict[str, str] = field(default_factory=dict)  # the folder of each package that is not installed
    has_links: bool = False  # to all else beside the code, for code that runs inside the snapshot
    # For a command:
    folder: Path | None = None  # where it was submitted
    compared: list[str] = field(default_factory=list)  # the places that it reads past the snapshot
    outputs: list[str] = field(default_factory=list)  # the paths that its shell writes to
    # The files that were passed over, by the place of their folder, in case something names them.
    _others: list[tuple[str, Path, list[str]]] = field(default_factory=list)

    def add(self, source: Path, place: str) -> None:
        """Adds a file, or the code of a folder. Of two files for one place, the first stays."""
        self.copies.setdefault(str(source.parent.resolve() / source.name), place := os.path.normpath(place))
        if source.is_file():
            self.files.setdefault(place, source)
            return
        tracked = tracked_files(source)
        for inner, names in _walk(source):
            others = []
            for name in names:
                if not (name.endswith(CODE) or (f"{inner}{name}" in tracked and _is_small_text(source / inner / name))):
                    others.append(name)
                elif os.access(source / inner / name, os.R_OK):
                    self.files.setdefault(os.path.normpath(f"{place}/{inner}{name}"), source / inner / name)
            self._others.append((os.path.normpath(f"{place}/{inner}"), source / inner, others))

    def add_named(self, modules: Mapping[str, str], words: str, code: str = "") -> None:
        """Adds the top-level `modules` and the text files that `words` or any code names.

        `words` may leave out a file's suffix, as `--config small` does.
        """
        stems = {name for name in names_in(words) if name[0].isalpha()}
        left = dict(modules)
        read: set[Path] = set()
        names: set[str] = set()
        while True:
            text = "\n".join([words, code, *map(_code_in, set(self.files.values()) - read)])
            read.update(self.files.values())
            names |= names_in(text)
            for name in sorted({first or second for first, second in _MODULE.findall(text)} & left.keys()):
                self._add_module(name, Path(left.pop(name)))
            self._add_named_files(names, stems)
            if read.issuperset(self.files.values()):
                return

    def _add_module(self, name: str, path: Path) -> None:
        path = path.parent.resolve() / path.name
        if path.is_dir() and not any(each.endswith(MODULES) for _, names in _walk(path) for each in names):
            return
        self.editable[name] = str(path.parent)
        if not any(file.is_relative_to(path) for file in self.files.values()):
            self.add(path, f"{self.place_for(path.parent)}/{path.name}")

    def _add_named_files(self, names: set[str], stems: set[str]) -> None:
        """A file's folders must be named too, up to one that holds code, or each sample's meta.json would count."""
        with_code = {".", *(os.path.dirname(place) or "." for place in self.files if place.endswith(CODE))}
        for place, folder, others in self._others:
            above = place
            while above not in with_code and names_in(os.path.basename(above)) <= names:
                above = os.path.dirname(above) or "."
            for name in others if above in with_code else ():
                is_named = name in names or name.rpartition(".")[0] in stems
                if (is_named or (" " in name and names_in(name) <= names)) and _is_small_text(folder / name):
                    self.files.setdefault(os.path.normpath(f"{place}/{name}"), folder / name)

    def place_for(self, path: Path) -> str:
        """Where the copy of a path belongs: inside that of a folder above it, or else in a place of its own."""
        for original, place in self.copies.items():
            if path.is_relative_to(original):
                return os.path.normpath(place / path.relative_to(original))
        return f".elsewhere{path}"

    def links(self) -> Iterator[tuple[str, Path]]:
        """All that lies beside the files, with its place."""
        entered = {str(folder) for place in self.files for folder in Path(place).parents} | {"."}
        for place, folder, _ in self._others:
            for name in os.listdir(folder) if place in entered else ():
                is_left_out = name.startswith(".") or name == "__pycache__"
                if not (is_left_out or (os.path.isdir(f"{folder}/{name}") and is_apart(folder / name))):
                    yield f"{place}/{name}", folder / name


def job_sources(sources: Iterable[Path], modules: Mapping[str, str], config_text: str) -> Sources:
    """The snapshot of a Job. A source is a module, a package or `folder/*`; all go into one folder for sys.path."""
    found = Sources(has_links=True)
    for source in sources:
        found.add(*((source.parent, ".") if source.name == "*" else (source, source.name)))
    found.add_named(modules, config_text)
    return found


def names_in(text: str) -> set[str]:
    return set(_NAME.findall(text))


def git(folder: Path, *words: str, given: str = "") -> str:
    """Its output, or nothing where there is no git or no repository."""
    if not shutil.which("git"):
        return ""
    done = subprocess.run(["git", "-C", folder, *words], input=os.fsencode(given), capture_output=True, check=False)
    return os.fsdecode(done.stdout).removesuffix("\n") if done.returncode == 0 else ""


def tracked_files(folder: Path) -> set[str]:
    return set(git(folder, "ls-files", "-z").split("\0")) - {""}


def project_of(folder: Path) -> Path:
    """The git repository that tracks files of the folder, or else the folder itself."""
    return Path(git(folder, "rev-parse", "--show-toplevel")).resolve() if tracked_files(folder) else folder


def is_apart(folder: Path) -> bool:
    """Whether it is an environment, a run or a sweep, which are neither the user's code nor their data."""
    if any(os.path.exists(folder / mark) for mark in ("pyvenv.cfg", "conda-meta")) or is_run(folder):
        return True
    return os.path.exists(folder / SWEEP_FILE) and any(map(is_run, folder.iterdir()))


def _walk(top: Path, inner: str = "", above: tuple[str, ...] = ()) -> Iterator[tuple[str, list[str]]]:
    """Each folder, as `a/b/`, with the names of its files. Hidden ones are left out, and links that lead to no code."""
    try:
        with os.scandir(f"{top}/{inner}") as listing:
            entries = list(listing)
    except (PermissionError, FileNotFoundError):
        return
    marks = ("pyvenv.cfg", "conda-meta", SWEEP_FILE, HOME, "config.json")  # they spare most folders the question
    if inner and any(entry.name in marks for entry in entries) and is_apart(top / inner):
        return
    entries = sorted((entry for entry in entries if entry.name[0] != "."), key=lambda entry: entry.name)
    yield inner, [entry.name for entry in entries if (os.path.isfile(entry) if entry.is_symlink() else entry.is_file())]
    for entry in entries:
        if entry.is_dir(follow_symlinks=False) and entry.name != "__pycache__":
            yield from _walk(top, f"{inner}{entry.name}/", above)
        elif entry.is_symlink() and os.path.isdir(entry) and os.access(entry, os.R_OK):
            real = os.path.realpath(entry)
            is_a_circle = real in above or Path(os.path.realpath(top / inner)).is_relative_to(real)
            if not is_a_circle and any(name.endswith(CODE) for name in os.listdir(real)):
                yield from _walk(top, f"{inner}{entry.name}/", (*above, real))


def _is_small_text(path: Path) -> bool:
    """Text is what has no zero byte, as for git."""
    return os.access(path, os.R_OK) and path.stat().st_size <= MAX_TEXT_BYTES and b"\0" not in path.read_bytes()


def _code_in(path: Path) -> str:
    """Nothing for a file that is no code, since a list of samples names data."""
    if path.name.endswith(tuple(EXTENSION_SUFFIXES)):
        return ""
    text = path.read_text(errors="replace")
    return text if path.name.endswith(CODE) or text.startswith("#!") else ""
