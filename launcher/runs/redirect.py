"""Makes Python import from a copy of the code, wherever it would have found the original.

The modules are then in the copy, by their `__file__` too. A command's Python loads this file, and may be an old one
without launcher, so it uses the standard library alone.
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder

ORIGINS = ".origins.json"
SHIELD = "LAUNCHER_SHIELD"  # set if the command's first Python must outlive the scheduler's TERM
FILES = "LAUNCHER_FILES"  # for a command's sitecustomize: where the run's copy and its working folder are


class Redirect:
    """A finder for `sys.meta_path`."""

    def __init__(self, code: str, origins: dict | None = None) -> None:
        self.code = os.path.realpath(code)
        if origins is None:
            with open(os.path.join(code, ORIGINS), encoding="utf-8") as file:
                origins = json.load(file)
        self.copies: dict[str, str] = origins["copies"]  # the place in the copy of each original file or folder
        self.editable: dict[str, str] = origins["editable"]  # folders of packages that are not on sys.path, by name
        self._real_folders: dict[str, str] = {}
        # Half of a package must not come from the copy. Nor launcher, which has to match the supervisor's.
        self._left_alone = {"launcher", *sys.modules}

    def install(self) -> None:
        sys.meta_path[:] = [finder for finder in sys.meta_path if not isinstance(finder, Redirect)]
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)

    def copy_of(self, path: str) -> str | None:
        for original, name in self.copies.items():
            if path == original or path.startswith(original + os.sep):
                copy = os.path.realpath(os.path.join(self.code, name) + path[len(original) :])
                if f"{copy}/".startswith(f"{self.code}/") and os.path.exists(copy):  # and not just a link back
                    return copy
        return None

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        if name.partition(".")[0] in self._left_alone:
            return None
        folders = [os.fspath(folder) for folder in (sys.path if path is None else path)]
        if name in self.editable:
            folders.append(self.editable[name])
        search = []
        for folder in folders:
            stem = os.path.join(self._real(folder), name.rpartition(".")[2])
            copy = self.copy_of(stem + ".py") or self.copy_of(stem)
            search += [os.path.dirname(copy), folder] if copy else [folder]
        return PathFinder.find_spec(name, search) if search != folders else None

    def _real(self, folder: str) -> str:
        if folder not in self._real_folders or not os.path.isabs(folder):
            self._real_folders[folder] = os.path.realpath(folder)
        return self._real_folders[folder]
