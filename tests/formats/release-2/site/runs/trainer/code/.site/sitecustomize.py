"""Makes Python import a run's copy of the code, wherever it would have found the original.

A command's run holds this file as `sitecustomize.py`, on the PYTHONPATH, so it reaches every Python that the command
starts. That may be an old one without launcher, so this file uses the standard library alone.
"""

from __future__ import annotations

import json
import os
import signal
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder

ORIGINS = ".origins.json"
SITE = ".site"
SHIELD = "LAUNCHER_SHIELD"  # set if the command's first Python must outlive the scheduler's TERM


class Redirect:
    """A finder for `sys.meta_path`."""

    def __init__(self, code: str) -> None:
        self.code = os.path.realpath(code)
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


def _restart_from_copy(redirect: Redirect) -> None:
    """Starts Python again on the copy of its script, so that `python train.py` in a shell script runs the copy."""
    script = sys.argv[0]
    copy = None if script in ("", "-", "-c", "-m") else redirect.copy_of(os.path.realpath(script))
    if copy and copy != os.path.realpath(script):
        with open("/proc/self/cmdline", "rb") as file:
            words = file.read().split(b"\0")[:-1]
        words[-len(sys.argv)] = os.fsencode(copy)
        os.execv(sys.executable, words)


def _outlive_term() -> None:
    """Ignores TERM, which some sites send to every process of a job, so that the script gets its own signal."""

    def do_nothing(number: int, frame: object) -> None:
        pass

    def hand_back() -> None:
        if signal.getsignal(signal.SIGTERM) is do_nothing:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})

    signal.signal(signal.SIGTERM, do_nothing)
    os.register_at_fork(
        before=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM}),
        after_in_parent=lambda: signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM}),
        after_in_child=hand_back,
    )


def _run_hidden_sitecustomize() -> None:
    """Runs the sitecustomize that Python would have run without this one."""
    others = [folder for folder in sys.path if os.path.basename(folder) != SITE]
    spec = PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        from importlib.util import module_from_spec

        spec.loader.exec_module(module_from_spec(spec))


if __name__ == "sitecustomize":
    _redirect = Redirect(os.path.dirname(os.path.dirname(__file__)))
    _restart_from_copy(_redirect)
    _redirect.install()
    if os.environ.pop(SHIELD, None):
        _outlive_term()
    _run_hidden_sitecustomize()
