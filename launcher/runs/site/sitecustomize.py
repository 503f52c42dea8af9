"""Runs first in every Python that a user's command starts, since this folder is on its PYTHONPATH.

That Python may be an old one without launcher, so this file uses the standard library alone.
"""

from __future__ import annotations

import json
import os
import signal
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec, spec_from_file_location
from types import ModuleType

_HERE = os.path.dirname(os.path.abspath(__file__))


def _neighbour(name: str) -> ModuleType:
    """A module of launcher.runs, under another name, since the script may have a `launcher` of its own."""
    sys.modules.setdefault("_launcher_runs", ModuleType("_launcher_runs")).__path__ = [os.path.dirname(_HERE)]
    return import_module(f"_launcher_runs.{name}")


def _serve_files(run: str, code: str, copies: dict, marks: str | None, inside: str | None, moved: dict) -> None:
    """The arguments are those of `launcher.runs.workspace.Files`."""
    with open(os.path.join(code, _redirect.ORIGINS), encoding="utf-8") as file:
        origins = dict(json.load(file), copies=copies)
    script = "" if sys.argv[0] in ("-", "-c", "-m") else sys.argv[0]
    if inside:
        finder = _redirect.Redirect(inside, dict(origins, copies=moved))
        if script and (copy := finder.copy_of(os.path.realpath(script))):
            _start_again(copy)
        finder.install()
    if marks:
        submitted = _neighbour("as_submitted").AsSubmitted(code, origins, marks)
        if script and submitted.copy_if_edited(script):  # Python is about to read it past every hook
            _start_again("-c", "__import__('sitecustomize').run_script()", script)
        _neighbour("file_hooks").FileHooks(submitted, run, has_own_folder=bool(inside)).install()
        if "LAUNCHER_REHEARSAL" in os.environ:
            _neighbour("script_rehearsal").install(submitted)


def _start_again(*in_place_of_script: str) -> None:
    with open("/proc/self/cmdline", "rb") as file:
        words = [os.fsdecode(word) for word in file.read().split(b"\0")[:-1]]
    if list(in_place_of_script) != [os.path.realpath(sys.argv[0])]:
        os.execv(sys.executable, [*words[: -len(sys.argv)], *in_place_of_script, *sys.argv[1:]])


def run_script() -> None:
    """Does what `python SCRIPT` does, with the script as it was submitted."""
    del sys.argv[0]
    path, main = os.path.abspath(sys.argv[0]), vars(sys.modules["__main__"])
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    with open(path, "rb") as file:
        code = compile(file.read(), path, "exec", dont_inherit=True)
    main.update(__file__=path, __cached__=None)
    exec(code, main)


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
    others = [folder for folder in sys.path if not folder.endswith("launcher/runs/site")]
    if (spec := PathFinder.find_spec("sitecustomize", others)) and spec.loader:
        _load(spec)


def _load(spec: ModuleSpec | None) -> ModuleType:
    assert spec and spec.loader
    spec.loader.exec_module(module := module_from_spec(spec))
    return module


if __name__ == "sitecustomize":
    try:
        _redirect = _neighbour("redirect")
        if _redirect.FILES in os.environ:
            _serve_files(**json.loads(os.environ[_redirect.FILES]))
        if os.environ.pop(_redirect.SHIELD, None):
            _outlive_term()
        if os.path.exists(_path := os.environ.get("LAUNCHER_PROBES", "")):
            (_probes := _load(spec_from_file_location("launcher_probes", _path))).install()
            if "LAUNCHER_STANDBY" in os.environ:
                _neighbour("standby").Standby(_probes.watch_loads).run_ahead()
    finally:
        if "LAUNCHER_STANDBY" in os.environ:  # nothing holds it, and Python would run the script beside the live one
            os._exit(1)
    _run_hidden_sitecustomize()
