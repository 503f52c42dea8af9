"""Chooses the files of a snapshot: the Python, and the text files that are named in it or that git tracks.

A command's other files are checked as it reads them, so for it this only decides whether an edit stops the run.
"""

import os
import re
import shutil
import subprocess
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path

from launcher.runs.as_submitted import MODULES, is_text
from launcher.runs.directory import HOME, SWEEP_FILE, is_run

# The room for all that is not Python, since nothing but size and number tells a corpus from a config.
ROOM_BYTES, ROOM_FILES = 2**23, 2**11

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
    time_ns: int = field(default_factory=time.time_ns)
    compared: list[str] = field(default_factory=list)  # the places that it reads past the snapshot
    scripts: list[str] = field(default_factory=list)  # of those, the ones that a shell runs
    outputs: list[str] = field(default_factory=list)  # the paths that its shell writes to
    # Each folder, and the names of its files that are not Python, by place.
    listing: dict[str, tuple[Path, list[str]]] = field(default_factory=dict)
    _room_bytes: int = ROOM_BYTES

    def add(self, source: Path, place: str) -> None:
        """Adds a file, or the Python of a folder. Of two files for one place, the first stays."""
        self.copies.setdefault(str(source.parent.resolve() / source.name), place := os.path.normpath(place))
        if source.is_file():
            self.files.setdefault(place, source)
            return
        for inner, names in _walk(source):
            self.listing.setdefault(os.path.normpath(f"{place}/{inner}"), (source / inner, others := []))
            for name in names:
                if name[0] == "." or not name.endswith(MODULES):
                    others.append(name)
                elif os.access(source / inner / name, os.R_OK):
                    self.files.setdefault(os.path.normpath(f"{place}/{inner}{name}"), source / inner / name)

    def add_named(self, modules: Mapping[str, str], words: str) -> None:
        """Adds the top-level `modules` and text files that `words` or a copied file names, and then what git tracks."""
        left, names = dict(modules), set[str]()
        read: set[Path] = set()
        while words or not read.issuperset(self.files.values()):
            unread = filter(is_text, set(self.files.values()) - read)
            text, words = "\n".join([words, *(path.read_text(errors="replace") for path in unread)]), ""
            read.update(self.files.values())
            names.update(_NAME.findall(text))
            for name in sorted({first or second for first, second in _MODULE.findall(text)} & left.keys()):
                self._add_module(name, Path(left.pop(name)))
            self.add_texts(self.others(names))
        for original, place in self.copies.items():
            tracked = tracked_files(Path(original)) if place in self.listing else ()
            # What is not listed lies in an environment, a run or a hidden folder.
            listed = (name for name in tracked if os.path.normpath(f"{place}/{name}/..") in self.listing)
            self.add_texts({f"{place}/{name}": f"{original}/{name}" for name in listed})
        if self.has_links:  # nothing checks a file that is read through one
            self.add_texts(self.others(names, is_named=False))

    def _add_module(self, name: str, path: Path) -> None:
        path = path.parent.resolve() / path.name
        if path.is_dir() and not any(each.endswith(MODULES) for _, names in _walk(path) for each in names):
            return
        self.editable[name] = str(path.parent)
        if not any(file.is_relative_to(path) for file in self.files.values()):
            self.add(path, f"{self.place_for(path.parent)}/{path.name}")

    def others(self, names: set[str], is_named: bool = True) -> dict[str, str]:
        """The paths of files that are not Python, by place. A name may lack its suffix, as in `--config small`.

        A file's folders must be named, up to one that has a copied file, or each sample's meta.json would count.
        """
        entered, found = {".", *(os.path.dirname(place) or "." for place in self.files)}, {}
        stems = {name for name in names if name[0].isalpha()}
        for place, (folder, others) in self.listing.items():
            above = place
            while above not in entered and names.issuperset(_NAME.findall(os.path.basename(above))):
                above = os.path.dirname(above) or "."
            for name in others if above in entered else ():
                if not is_named or name in names or name.rpartition(".")[0] in stems:
                    found[f"{place}/{name}"] = f"{folder}/{name}"
        return found

    def add_texts(self, paths: Mapping[str, str]) -> None:
        """The smallest first, while there is room. None that is hidden, or of a kind that has too many for the room."""
        kinds = Counter(path.rpartition(".")[2] for path in paths.values())
        few = (place for place, path in paths.items() if kinds[path.rpartition(".")[2]] <= ROOM_FILES)
        new = {os.path.normpath(place): paths[place] for place in few if "/." not in place and is_text(paths[place])}
        for place in sorted(new.keys() - self.files.keys(), key=lambda place: (os.path.getsize(new[place]), place)):
            if (size := max(os.path.getsize(new[place]), ROOM_BYTES // ROOM_FILES)) <= self._room_bytes:
                self._room_bytes -= size
                self.files[place] = Path(new[place])

    def place_for(self, path: Path) -> str:
        """Where the copy of a path belongs: inside that of a folder above it, or else in a place of its own."""
        for original, place in self.copies.items():
            if path.is_relative_to(original):
                return os.path.normpath(place / path.relative_to(original))
        return f".elsewhere{path}"

    def links(self) -> Iterator[tuple[str, Path]]:
        """All that lies beside the files, with its place."""
        entered = {str(folder) for place in self.files for folder in Path(place).parents} | {"."}
        for place, (folder, _) in self.listing.items():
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
    """Each folder, as `a/b/`, with the names of its files. Hidden folders are left out, and links that lead to data."""
    try:
        with os.scandir(f"{top}/{inner}") as listing:
            entries = list(listing)
    except (PermissionError, FileNotFoundError):
        return
    marks = ("pyvenv.cfg", "conda-meta", SWEEP_FILE, HOME, "config.json")  # they spare most folders the question
    if inner and any(entry.name in marks for entry in entries) and is_apart(top / inner):
        return
    entries.sort(key=lambda entry: entry.name)
    yield inner, [entry.name for entry in entries if (os.path.isfile(entry) if entry.is_symlink() else entry.is_file())]
    for entry in (entry for entry in entries if entry.name[0] != "."):
        if entry.is_dir(follow_symlinks=False) and entry.name != "__pycache__":
            yield from _walk(top, f"{inner}{entry.name}/", above)
        elif entry.is_symlink() and os.path.isdir(entry) and os.access(entry, os.R_OK):
            real = os.path.realpath(entry)
            is_a_circle = real in above or Path(os.path.realpath(top / inner)).is_relative_to(real)
            if not is_a_circle and (any(name.endswith(MODULES) for name in os.listdir(real)) or _is_small(real)):
                yield from _walk(top, f"{inner}{entry.name}/", (*above, real))


def _is_small(folder: str) -> bool:
    return all(count <= ROOM_FILES for count in accumulate(len(a) + len(b) for _, a, b in os.walk(folder)))
