"""The small parent of one rank.

A rank cannot report its own KILL or segfault, and it cannot end its workers afterwards. Its keeper does both. It also
holds stop signals back until the rank listens, and delivers them past any wrapper that stands between the two.
"""

import os
import signal
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from launcher.runs import protocol
from launcher.runs.directory import Run
from launcher.runs.events import read_events, record_event
from launcher.runs.protocol import CLEAN_ENDS, DUMP_STACKS, EXIT_FAILED, LISTENING, STOP_SIGNALS, Failed, Signalled
from launcher.supervisor import processes
from launcher.supervisor.program import Program

_PARENT_DIED = signal.SIGHUP
_AWAITED = {*STOP_SIGNALS, DUMP_STACKS, LISTENING, _PARENT_DIED, signal.SIGCHLD}


class Keeper:
    """Its process must have blocked its signals: see `hold_signals`."""

    def __init__(self, program: Program, rank: int, node: str) -> None:
        self.program, self.rank, self.node = program, rank, node
        self.events = Run(Path(os.environ[protocol.RUN])).rank_file(int(os.environ[protocol.ATTEMPT]), rank)
        self.received: set[int] = set()
        self.listeners: set[int] = set()  # the processes that have asked for the signals

    def __call__(self) -> int:
        """Runs the rank to its end, and returns the exit code for whatever started the keeper."""
        processes.adopt_orphans()
        processes.signal_when_parent_dies(_PARENT_DIED)
        os.environ[protocol.KEEPER] = str(os.getpid())
        _start_cleaner()
        if (child := os.fork()) == 0:
            self._become_rank()
        code = self._wait_for(child)
        processes.signal_descendants(os.getpid(), signal.SIGKILL)
        if code is None:
            return EXIT_FAILED
        if any(isinstance(event, CLEAN_ENDS) for event in read_events(self.events)):
            return 0  # any other code could end the ranks that are still leaving
        self._record_failure(*_describe_exit(code))
        return EXIT_FAILED

    def _become_rank(self) -> NoReturn:
        processes.signal_when_parent_dies(signal.SIGKILL)
        # A wrapper such as `conda run` inherits these, and so outlives a signal to the whole process tree.
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python has set these to be ignored
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, STOP_SIGNALS | {DUMP_STACKS})
        try:
            os.execvp(self.program.command[0], self.program.command)
        except OSError as error:
            self._record_failure("error", f"Cannot start {self.program.command[0]}: {error.strerror}.")
        finally:
            os._exit(EXIT_FAILED)

    def _wait_for(self, child: int) -> int | None:
        """Passes signals on until the child ends. Returns its exit code, or None if our parent has died first."""
        while True:
            info = signal.sigwaitinfo(_AWAITED)
            if info.si_signo == _PARENT_DIED:
                return None
            if info.si_signo == LISTENING:
                self.listeners.add(info.si_pid)
                _send(self.received, {info.si_pid})
            elif info.si_signo in STOP_SIGNALS:
                self._pass_on(signal.Signals(info.si_signo), self.listeners or {child})
            elif info.si_signo == DUMP_STACKS:
                self._dump_stacks(self.listeners or {child})
            elif (code := _reap(child)) is not None:
                return code

    def _pass_on(self, number: signal.Signals, pids: set[int]) -> None:
        sent = signal.SIGTERM if number == signal.SIGINT else number  # a rank leaves at once on a second INT
        self.received.add(sent)
        _send({sent}, pids)
        with suppress(OSError):
            record_event(self.events, Signalled(signals=[number.name]))

    def _dump_stacks(self, pids: set[int]) -> None:
        for pid in pids:
            if processes.is_stopped(pid):
                self._record_failure("hung", "The process was stopped by a signal and never continued.")
            processes.dump_stacks(pid)

    def _record_failure(self, kind: str, message: str) -> None:
        record_event(self.events, Failed(kind=kind, message=message, rank=self.rank, node=self.node, hardware=True))


def _start_cleaner() -> None:
    """Forks a process that ends all of the rank's own, should the keeper itself be killed."""
    reader, writer = os.pipe()
    if os.fork() == 0:
        os.close(writer)
        os.read(reader, 1)  # returns once the keeper's end of the pipe is closed
        processes.kill_marked(protocol.KEEPER, os.environ[protocol.KEEPER])
        os._exit(0)
    os.close(reader)


def _send(numbers: set[int], pids: set[int]) -> None:
    for pid in pids:
        for number in numbers:
            with suppress(ProcessLookupError):
                os.kill(pid, number)


def _reap(child: int) -> int | None:
    """Collects the children that have ended, adopted ones too. Returns the rank's exit code once it is among them."""
    while (ended := os.waitpid(-1, os.WNOHANG))[0]:
        if ended[0] == child:
            return os.waitstatus_to_exitcode(ended[1])
    return None


def _describe_exit(code: int) -> tuple[str, str]:
    """The kind of failure and its message."""
    if code >= 0:
        return "crashed", f"The process exited with code {code} before the run had ended. See its log."
    hint = " The usual cause is running out of memory." if code == -signal.SIGKILL else ""
    return "killed", f"The process was killed by {signal.Signals(-code).name}.{hint}"
