"""What only a rank's own Python can tell: its stack, whether it loads earlier work, and how it meets the other ranks.

A command's `sitecustomize` runs this file in every Python that the command starts. That may be an old one without
launcher, so it uses the standard library alone.
"""

from __future__ import annotations

import atexit
import faulthandler
import gc
import json
import os
import posix
import re
import signal
import sys
import threading
import time
from contextlib import suppress
from typing import IO, Any

# Variables, from the keeper. A probe whose variable is unset stays off.
PROBES = "LAUNCHER_PROBES"  # this file
STACK_FILE = "LAUNCHER_STACK_FILE"
LOADS = "LAUNCHER_LOADS"  # the arguments of `_note_first_load`, as JSON; or empty
WAITS = "LAUNCHER_WAITS"  # the path of each rank's record of its waiting, but for the rank's number
FIRST_STEP = "LAUNCHER_FIRST_STEP"  # the file for what a standby needs to know of this process
SIGNALS = "LAUNCHER_SIGNALS"  # a file that gets the number of each signal which a handler of the script takes

WRITE_STACK = signal.SIGRTMIN + 2
WAIT_SAMPLE_SECONDS = 0.25

# What an optimizer and a Session import when they are made. A standby does so ahead.
_SLOW_IMPORTS = ("torch._dynamo", "launcher.session")
_WAITS_FOR_OTHERS = ("/torch/distributed/", "/torch/nn/parallel/", "/torch/autograd/", "/launcher/core/")
_NO_GROUP = (
    "Rank {rank} has taken an optimizer step without a process group, so all ranks would train the same model, into "
    "the same files. Ask for one rank, or call init_process_group() and use DistributedDataParallel. If the ranks are "
    "meant to work apart, start the command with `env WORLD_SIZE=1`."
)


def install() -> None:
    with suppress(KeyError, OSError):
        descriptor = os.open(os.environ[STACK_FILE], os.O_WRONLY | os.O_APPEND)
        # Only the thread that the signal has interrupted: reading a running thread's frames can crash the process.
        faulthandler.register(WRITE_STACK, file=descriptor, all_threads=False)
    watch_loads()
    if WAITS in os.environ:
        sys.meta_path.insert(0, _FirstStep())
        atexit.register(_hurry_after_lost_peer)  # the first to be registered is the last to run


def watch_loads() -> None:
    with suppress(KeyError, ValueError, OSError):
        _note_first_load(**json.loads(os.environ[LOADS]))


def _hurry_after_lost_peer() -> None:
    """The restart waits for this process, which would spend most of its exit on collecting torch's modules."""
    error = getattr(sys, "last_value", None)
    if isinstance(error, RuntimeError) and ("/gloo/" in str(error) or type(error).__module__ == "torch.distributed"):
        cycle: list[object] = [*sys.modules.values()]  # Python empties the modules that are left, which closes files
        cycle.append(cycle)
        gc.freeze()


def _note_first_load(record: str, since: float, until: float, ours: list[str]) -> None:
    """Appends to `record` the time of the first file to be read that was written between `since` and `until`."""
    with open(record, "a"):  # its being there says that a Python has run
        pass
    no_checkpoints = ("/proc/", "/sys/", "/dev/", *ours)
    is_noted = False

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        nonlocal is_noted
        if is_noted or event != "open" or isinstance(arguments[0], int) or arguments[2] & (os.O_WRONLY | os.O_TRUNC):
            return
        with suppress(OSError, ValueError, TypeError):
            path = os.path.abspath(os.fsdecode(arguments[0]))
            if path.startswith(no_checkpoints) or path.endswith((".py", ".pyc")) or not os.path.isfile(path):
                return
            if since < (written := os.path.getmtime(path)) <= until:
                is_noted = True
                with open(record, "a") as file:
                    file.write(f"{written}\n")

    sys.addaudithook(hook)


class _FirstStep:
    """Acts at the first step of any of torch's optimizers. As a finder it finds nothing, but sees torch arrive."""

    def __init__(self) -> None:
        self._is_registered = self._has_stepped = False
        self._variables = dict(posix.environ)  # as os.environ, whose readers a standby takes note of
        self._folders = list(sys.path)
        self._late_imports: dict[str, list[str]] = {}

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name in _SLOW_IMPORTS:
            changes = self._variables.items() ^ posix.environ.items()
            folders = {os.path.abspath(each) for each in sys.path if each not in self._folders}
            self._late_imports[name] = sorted({os.fsdecode(variable) for variable, _ in changes} | folders)
        module = None if self._is_registered else sys.modules.get("torch.optim.optimizer")
        if register := getattr(module, "register_optimizer_step_pre_hook", None):
            self._is_registered = True
            register(self._before_step)

    def _before_step(self, *arguments: object) -> None:
        torch = sys.modules["torch"]
        if self._has_stepped or getattr(getattr(torch, "compiler", None), "is_compiling", bool)():
            return
        self._has_stepped = True
        _note_first_step(self._late_imports)
        _note_signals()
        if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
            _refuse_rank_without_group()
        elif torch.distributed.get_world_size() > 1:
            path = f"{os.environ[WAITS]}{torch.distributed.get_rank()}.json"
            threading.Thread(target=_sample_waiting, args=(path, threading.get_ident()), daemon=True).start()


def _note_first_step(late_imports: dict[str, list[str]]) -> None:
    """Only a keeper's own child can have a standby. Whatever stood between the two would run too early."""
    with suppress(KeyError, OSError):
        if str(os.getppid()) == os.environ["LAUNCHER_KEEPER"] and sys.version_info >= (3, 10):
            attempt, executable = int(os.environ["LAUNCHER_ATTEMPT"]), os.readlink("/proc/self/exe")
            with open(os.environ[FIRST_STEP], "w") as file:
                json.dump({"attempt": attempt, "executable": executable, "late_imports": late_imports}, file)


def _note_signals() -> None:
    """A TERM need not come through the keeper, and a script that saves at one may well exit with 0."""
    with suppress(KeyError, OSError, ValueError):  # the last: this is not the main thread
        ours = os.open(os.environ[SIGNALS], os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK)
        if (theirs := signal.set_wakeup_fd(ours)) != -1:
            signal.set_wakeup_fd(theirs)
        else:
            os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))


def _refuse_rank_without_group() -> None:
    """Rank 0 is left alone, since it may train something on the side. A Session, Horovod and MPI need no group."""
    size = int(os.environ.get("WORLD_SIZE") or os.environ.get("GROUP_WORLD_SIZE") or 1)
    rank = int(os.environ.get("RANK") or os.environ.get("GROUP_RANK") or 0)
    if size == 1 or rank == 0 or any(name in sys.modules for name in ("launcher.core", "horovod", "mpi4py")):
        return
    node, message = os.environ.get("SLURMD_NODENAME") or os.uname().nodename, _NO_GROUP.format(rank=rank)
    event = {"event": "failed", "time": time.time(), "kind": "error", "message": message, "rank": rank, "node": node}
    with open(os.environ["LAUNCHER_KEEPER_EVENTS"], "a") as file:
        file.write(json.dumps(event) + "\n")
    sys.exit(message)


def _sample_waiting(path: str, thread: int) -> None:
    """Counts how often the training thread is found in a collective. It writes ever more seldom."""
    samples, waiting, next_write = 0, 0, 20.0
    with suppress(OSError), scratch_file() as scratch:
        while places := places_in(thread, scratch):
            samples += 1
            waiting += any(part in places[0][0] for part in _WAITS_FOR_OTHERS)
            if samples >= next_write:
                next_write = samples * 1.25
                record = {"attempt": int(os.environ["LAUNCHER_ATTEMPT"]), "samples": samples, "waiting": waiting}
                with suppress(OSError), open(path, "w") as file:
                    json.dump(record, file)
            time.sleep(WAIT_SAMPLE_SECONDS)


def scratch_file() -> IO[bytes]:
    import tempfile  # not into every Python that a command starts

    return tempfile.TemporaryFile(buffering=0)


def places_in(thread: int, scratch: IO[bytes]) -> list[tuple[str, int]]:
    """Another thread's files and lines, innermost first, and at most 100.

    `sys._current_frames` and `f_back` can crash Python 3.11: they make objects, so the garbage collector may let the
    thread run on while its frames are read. faulthandler makes none, and keeps the GIL.
    """
    scratch.seek(0)
    faulthandler.dump_traceback(scratch)
    length = scratch.tell()
    scratch.seek(0)
    stack = scratch.read(length).partition(b"%016x" % thread)[2].partition(b"\n\n")[0]
    places = re.findall(rb'File "(.*)", line (\d+) in ', stack)
    return [(file.decode("unicode_escape", "replace"), int(line)) for file, line in places]
