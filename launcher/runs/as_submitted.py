"""Makes a command's Python read the project's files as they were submitted, at the paths where they are.

A file that has not been edited is read as ever, and so is one that the script itself has written. A command's Python
loads this file, and may be an old one without launcher, so it uses the standard library alone.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec, PathFinder
from importlib.util import spec_from_file_location

MODULES = (".py", *EXTENSION_SUFFIXES)
CODE = (*MODULES, ".sh", ".yaml", ".yml", ".toml")

# As they are before the sitecustomize wraps them.
_stat, _realpath, _open = os.stat, os.path.realpath, open


def advice(path: str) -> str:
    return (
        f"{path} has changed since the run was submitted, and the command reads it past the run's copy. "
        "Undo the change and resume, or take today's files with `launcher resume RUN --new-code`."
    )


class AsSubmitted:
    def __init__(self, code: str, origins: dict, marks: str) -> None:
        """`marks` is a folder with an empty file for each place that the script has written to."""
        self.code, self.marks = code, marks
        self.copies: dict[str, str] = origins["copies"]
        self.editable: dict[str, str] = origins["editable"]
        self.files = set(origins.get("files", ()))
        self.folders = {file[:end] for file in self.files for end, mark in enumerate(file) if mark == "/"}
        self.compared = set(origins.get("compared", ()))
        self.spans: list[tuple[float, float]] = []  # in which programs ran that the script has started
        self._names = {os.path.basename(place) for place in self.files | self.folders}

    def place_of(self, path: object) -> str | None:
        """Where the copy has that file or folder."""
        if not isinstance(path, (str, bytes, os.PathLike)):
            return None
        text = os.fsdecode(path).rstrip("/")
        if os.path.basename(text) not in self._names:  # which spares data every look at the disk
            return None
        for resolve in (os.path.abspath, _realpath):
            whole = resolve(text)
            for original, top in self.copies.items():
                if f"{whole}/".startswith(f"{original}/"):
                    place = os.path.normpath(top + whole[len(original) :])
                    if place in self.files or place in self.folders:
                        return place
        return None

    def copy_to_read(self, path: object) -> str | None:
        """A compared file was as submitted at the start, and the shell may have written it since."""
        copy = self.copy_if_edited(path)
        return None if copy and self.place_of(path) in self.compared else copy

    def copy_if_edited(self, path: object) -> str | None:
        """The copy of a file that somebody else has changed or removed, or of a folder that they have removed."""
        if (place := self.place_of(path)) is None:
            return None
        copy = os.path.join(self.code, place)
        try:
            now, then = _stat(path), _stat(copy)  # type: ignore[arg-type]
            if place in self.folders or (now.st_size, now.st_mtime_ns) == (then.st_size, then.st_mtime_ns):
                return None
            if any(start <= now.st_mtime <= end for start, end in self.spans):
                self.note_write(path)
        except OSError:
            pass
        return None if any(os.access(mark, os.F_OK) for mark in self._marks(place)) else copy

    def has_changed(self, path: str) -> bool:
        """By its content, for a file that cannot be served."""
        if (copy := self.copy_if_edited(path)) is None or self.place_of(path) in self.folders:
            return False
        try:
            with _open(path, "rb") as now, _open(copy, "rb") as then:
                return now.read() != then.read()
        except OSError:
            return True

    def note_write(self, path: object) -> None:
        """From now on, that file or folder is the script's own. Only code is as submitted again at the next start."""
        if (top := self.place_of(path)) is None:
            return
        os.makedirs(self.marks, exist_ok=True)
        for place in self.files | self.folders if top in self.folders else [top]:
            if f"{place}/".startswith(f"{top}/"):
                _open(self._marks(place)[place.endswith(CODE)], "a").close()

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
