"""A keeper's part before its attempt has begun: it starts the rank as a standby, and waits at the gate."""

import json
import os
import re
import select
import shutil
import signal
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from launcher.config.words import program_index
from launcher.runs import standby
from launcher.runs.directory import Run
from launcher.supervisor.memory import MemoryWatch
from launcher.supervisor.processes import signal_descendants
from launcher.supervisor.ranks import GATE
from launcher.supervisor.sampling import Allocated

SPARE = "LAUNCHER_SPARE"  # as JSON: the free bytes below which a standby gives way, and the allocation's marks
LOOK_SECONDS = 0.25

_KILL_FIRST = "1000"

# Forks the rank's process, which calls the given function with its command before it runs that.
ForkRank = Callable[[Callable[[Sequence[str]], None]], int]


class FirstStep(msgspec.Struct):
    """What a task's Python says at its first optimizer step, if it is its keeper's own child. See probes.py."""

    attempt: int
    executable: str
    late_imports: dict[str, list[str]]  # with the variables that it had changed by then, and its new sys.path


def first_step_file(run: Run, task: int) -> Path:
    return run.events / "first-steps" / f"task-{task}.json"


def read_first_step(run: Run, attempt: int, task: int) -> FirstStep | None:
    with suppress(OSError, msgspec.DecodeError):
        found = msgspec.json.decode(first_step_file(run, task).read_bytes(), type=FirstStep)
        return found if found.attempt == attempt else None
    return None


def can_be_held(words: Sequence[str], executable: str) -> bool:
    """Whether they start that very Python, with nothing before it and no option that skips our sitecustomize."""
    program, *rest = words[program_index(words) :]
    for word in rest:
        if word in ("-m", "-c") or not word.startswith("-"):
            break
        if not re.fullmatch("-[bBOPqsu]+", word):
            return False
    return os.path.realpath(shutil.which(program) or os.devnull) == executable


class StandbyKeeper:
    def __init__(self, gate: int, memory: MemoryWatch) -> None:
        self._gate, self._memory = gate, memory
        self._child: int | None = None

    @classmethod
    def if_early(cls, allocated: Allocated) -> "StandbyKeeper | None":
        """None for a keeper whose attempt has begun."""
        if GATE not in os.environ:
            return None
        spare_bytes, marks = json.loads(os.environ.pop(SPARE))
        return cls(int(os.environ.pop(GATE)), MemoryWatch(allocated._replace(marks=tuple(marks)), spare_bytes))

    def wait(self, read_live: Callable[[], FirstStep | None], fork_rank: ForkRank) -> dict[str, str] | None:
        """Returns the attempt's last variables once it has begun, or None if it never will. Signals wait till then."""
        # Its own live rank may come to the first step later than rank 0 has.
        while not (live := read_live()) and not select.select([self._gate], [], [], 4 * LOOK_SECONDS)[0]:
            pass
        if live:
            self._start(live, fork_rank)
        while not select.select([self._gate], [], [], LOOK_SECONDS)[0]:
            if self._child and self._memory.has_run_short():
                self.end()
            if self._child and os.waitid(os.P_PID, self._child, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                index = (self.end() or 0) - standby.EXIT_WITHOUT
                if live and 0 <= index < len(live.late_imports):
                    del live.late_imports[list(live.late_imports)[index]]
                    self._start(live, fork_rank)
        with open(self._gate, "rb", closefd=self._gate != 0) as gate:
            line = gate.readline()
        return json.loads(line) if line else None

    def release(self, variables: dict[str, str]) -> int | None:
        """The standby's process id, if it has taken over."""
        if self._child is None:
            return None
        with suppress(OSError):
            Path(f"/proc/{self._child}/oom_score_adj").write_text(Path("/proc/self/oom_score_adj").read_text())
            self._channel.sendall(f"{json.dumps(variables)}\n".encode())
            if self._channel.recv(1):
                self._channel.close()
                return self._child
        self.end()
        return None

    def end(self) -> int | None:
        """Returns the standby's exit code."""
        child, self._child = self._child, None
        if child is None:
            return None
        signal_descendants(child, signal.SIGKILL)
        os.kill(child, signal.SIGKILL)
        self._channel.close()
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    def _start(self, live: FirstStep, fork_rank: ForkRank) -> None:
        def prepare(words: Sequence[str]) -> None:
            if not can_be_held(words, live.executable):
                os._exit(standby.EXIT_UNFIT)
            Path("/proc/self/oom_score_adj").write_text(_KILL_FIRST)  # should memory run out between two looks
            theirs.set_inheritable(True)
            os.environ[standby.ORDERS] = json.dumps({"channel": theirs.fileno(), "late_imports": live.late_imports})

        self._channel, theirs = socket.socketpair()
        with theirs, suppress(OSError):
            self._child = fork_rank(prepare)
