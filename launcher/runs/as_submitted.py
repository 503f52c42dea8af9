"""Makes a command's Python read the project's files as they were submitted, at the paths where they are.

A file that has not been edited is read as ever, and so is one that the script itself has written. An edited one comes
from the copy, or stops the run. A command's Python loads this file, and may be an old one without launcher, so it uses
the standard library alone.
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec, PathFinder
from importlib.util import spec_from_file_location
from stat import S_ISREG
from typing import Any

MODULES = (".py", *EXTENSION_SUFFIXES)
# By each folder's place, the files that it had at the submission, as `/a/b/`. By `PLACE/`, a hidden file's digest.
LISTING = ".listing.json"
# A script that rewrites one of these once has edited its source, which is as submitted again at the next start.
_SOURCE = (*MODULES, ".sh", ".yaml", ".yml", ".toml")

# As they are before the sitecustomize wraps them.
_stat, _realpath, _open = os.stat, os.path.realpath, open


def advice(path: str) -> str:
    return (
        f"{path} has changed since the run was submitted, and the run cannot take it from its copy. "
        "Take today's files with `launcher resume RUN --new-code`."
    )


def is_text(path: str | os.PathLike[str]) -> bool:
    """As for git, that is a file with no zero byte near its start."""
    try:
        if not S_ISREG(_stat(path).st_mode):
            return False
        with _open(path, "rb") as file:
            return b"\0" not in file.read(8000)
    except (OSError, ValueError):
        return False


def digest_of(path: str | os.PathLike[str]) -> str:
    from hashlib import sha256

    with _open(path, "rb") as file:
        return sha256(file.read()).hexdigest()


class AsSubmitted:
    def __init__(self, code: str, origins: dict, marks: str) -> None:
        """`marks` is a folder with an empty file for each place that the script has written to."""
        self.code, self.marks = code, marks
        self.copies: dict[str, str] = origins["copies"]
        self.editable: dict[str, str] = origins["editable"]
        self.files = set(origins.get("files", ()))
        self.folders = {file[:end] for file in self.files for end, mark in enumerate(file) if mark == "/"}
        self.compared = set(origins.get("compared", ()))
        self.scripts: list[str] = origins.get("scripts", [])
        self.spans: list[tuple[float, float]] = []  # in which programs ran that the script has started
        self._names = {os.path.basename(place) for place in self.files | self.folders}
        self._time_ns = origins.get("time_ns", float("inf"))
        self._listing: dict[str, str] | None = None if "time_ns" in origins else {}

    def path_of(self, place: str) -> str:
        """Where the original is."""
        for original, top in self.copies.items():
            if top != "." and f"{place}/".startswith(f"{top}/"):
                return original + place[len(top) :]
        return os.path.join(next(iter(self.copies)), place)

    def place_of(self, path: object) -> str | None:
        """Where the copy has that file or folder."""
        if not isinstance(path, (str, bytes, os.PathLike)):
            return None
        if os.path.basename(os.fsdecode(path).rstrip("/")) not in self._names:  # which spares data a look at the disk
            return None
        return self._find(path, lambda place: place in self.files or place in self.folders)

    def _find(self, path: Any, is_known: Callable[[str], bool]) -> str | None:
        for resolve in (os.path.abspath, _realpath):
            whole = resolve(os.fsdecode(path))
            for original, top in self.copies.items():
                is_inside = f"{whole}/".startswith(f"{original}/")
                if is_inside and is_known(place := os.path.normpath(top + whole[len(original) :])):
                    return place
        return None

    def _was_there(self, place: str) -> bool:
        """Whether the project had that file or folder when it was submitted."""
        if self._listing is None:
            with _open(os.path.join(self.code, LISTING), encoding="utf-8") as file:
                self._listing = json.load(file)
        folder, name = os.path.split(place)
        is_copied = place in self.files or place in self.folders
        return is_copied or place in self._listing or f"/{name}/" in self._listing.get(folder or ".", "")

    def copy_to_read(self, path: object) -> str | None:
        """A compared file was as submitted at the start, and the shell may have written it since."""
        copy = self.copy_if_edited(path)
        return None if copy and self.is_compared(path) else copy

    def copy_if_edited(self, path: object) -> str | None:
        """The copy of a file that somebody else has changed or removed, or of a folder that they have removed."""
        if (place := self.place_of(path)) is None:
            return None
        copy = os.path.join(self.code, place)
        try:
            now, then = _stat(path), _stat(copy)  # type: ignore[arg-type]
            if place in self.folders or (now.st_size, now.st_mtime_ns) == (then.st_size, then.st_mtime_ns):
                return None
        except OSError:
            pass
        return None if self._is_own(path, place) else copy

    def is_edited_without_a_copy(self, path: Any) -> bool:
        """Whether somebody else has changed a text file that has none. Compiled code writes the others unseen."""
        try:
            if isinstance(path, int) or _stat(path).st_ctime_ns <= self._time_ns:
                return False
        except (OSError, ValueError):
            return False
        place = self._find(path, self._was_there)
        if place is None or place in self.files or self._is_own(path, place) or not is_text(path):
            return False
        known = (self._listing or {}).get(f"{place}/")
        return known is None or known != digest_of(path)

    def has_changed(self, path: str) -> bool:
        """For a file that cannot be served."""
        if (copy := self.copy_if_edited(path)) is None or self.place_of(path) in self.folders:
            return self.is_edited_without_a_copy(path)
        try:
            with _open(path, "rb") as now, _open(copy, "rb") as then:
                return now.read() != then.read()
        except OSError:
            return True

    def is_compared(self, path: Any) -> bool:
        return self._find(path, self.compared.__contains__) is not None

    def note_write(self, path: Any) -> None:
        """From now on, that file or folder is the script's own."""
        if place := self._find(path, self._was_there):
            os.makedirs(self.marks, exist_ok=True)
            lasting, for_now = self._marks(place)
            is_an_edit = place in self.files and place.endswith(_SOURCE) and not os.access(for_now, os.F_OK)
            _open(for_now if is_an_edit else lasting, "a").close()

    def _is_own(self, path: Any, place: str) -> bool:
        """Whether the script has written it, or has removed or replaced a folder above it."""
        if any(start <= _stat(path).st_mtime <= end for start, end in self.spans if os.access(path, os.F_OK)):
            self.note_write(path)
        above = [place[:end] for end, mark in enumerate(f"{place}/") if mark == "/"]
        return any(os.access(mark, os.F_OK) for each in above for mark in self._marks(each))

    def _marks(self, place: str) -> tuple[str, str]:
        """One that lasts, and one for this attempt."""
        from hashlib import sha256

        mark = os.path.join(self.marks, sha256(os.fsencode(place)).hexdigest())
        return mark, f"{mark}.{os.environ.get('LAUNCHER_ATTEMPT')}"

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        """Finds a module whose original is gone, and an extension that was built anew, which Python does not read."""
        last = name.rpartition(".")[2]
        endings = ["/__init__.py", *EXTENSION_SUFFIXES, ".py", ""]
        if not any(last + ending in self._names for ending in endings[1:]):
            return None
        folders = [os.fspath(folder) for folder in (sys.path if path is None else path)]
        folders += [self.editable[name]] if name in self.editable else []
        for index, folder in enumerate(folders):
            stem = os.path.join(os.path.abspath(folder), last)
            original = next((stem + ending for ending in endings if self.place_of(stem + ending)), None)
            if original and (copy := self.copy_if_edited(original)):
                earlier = PathFinder.find_spec(name, folders[:index] if original != stem else folders)
                if earlier and earlier.loader:
                    return earlier
                if original != stem:
                    return spec_from_file_location(name, original if original.endswith(".py") else copy)
                if self.place_of(stem) in self.folders:
                    spec = ModuleSpec(name, None, is_package=True)
                    spec.submodule_search_locations = [stem]
                    return spec
        return None
