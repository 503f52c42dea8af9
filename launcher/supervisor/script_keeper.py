"""The keeper of a user's command, which may know nothing of launcher.

It turns a stop signal into the notice that the command expects, and tells from its exit what has become of the work.
"""

import os
import re
import signal
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress

import psutil

from launcher.config.words import SHELLS
from launcher.errors import UserError
from launcher.runs import protocol, redirect, workspace
from launcher.runs.events import rank_events, read_events, read_progress
from launcher.runs.protocol import (
    EXIT_FAILED,
    STOP_SIGNALS,
    STOPPING,
    TIME_LIMIT_WARNING,
    Completed,
    Event,
    Exited,
    Failed,
    Stopped,
)
from launcher.supervisor import nccl, probes, processes
from launcher.supervisor.faults import HARDWARE, HARDWARE_SIGNALS, is_lost_peer
from launcher.supervisor.keeper import Keeper, send
from launcher.supervisor.program import Program, Script
from launcher.supervisor.sampling import Allocated, start_sampling
from launcher.supervisor.script_start import Place, set_variables, words_for
from launcher.supervisor.standby_keeper import StandbyKeeper

LATE_SIGNAL_SECONDS = 0.2  # a signal to the whole job can end the command before it has reached its keeper
HEAD_START_SECONDS = 0.05  # for rank 0's store: a rank that finds none yet tries again only after half a second
MAX_SEARCH_SECONDS = 60  # between searches for a handler of the notice
OUTPUT_BYTES = 12_000
OUTPUT_LINES = 80  # torchrun's own summary takes half of them

_EXCEPTION = re.compile(r"^(?:\[rank\d+\]: ?)?([\w.]*(?:Error|Exception|Interrupt)\b.*)", re.MULTILINE)
_TORCHRUN_CAUSE = re.compile(r"Root Cause .*?rank +: (?P<rank>\d+).*?exitcode +: (?P<code>-?\d+)", re.DOTALL)


def keep(program: Program, place: Place, allocated: Allocated) -> int:
    """The whole life of a keeper, for a Job or a command."""
    keeper = ScriptKeeper(program, program.script, place) if program.script else Keeper(program, place.rank, place.node)

    def start_threads() -> None:
        if place.local_rank == 0:
            start_sampling(place.node, place.node_rank, allocated)

    return keeper(start_threads, StandbyKeeper.if_early(allocated))


class ScriptKeeper(Keeper):
    def __init__(self, program: Program, script: Script, place: Place) -> None:
        super().__init__(program, place.rank, place.node)
        self.script, self.place = script, place
        self.events = self.run.keeper_file(self.attempt, place.rank)
        self.notice = signal.Signals[script.notice] if script.notice else None
        self.first_rank = place.rank * (script.ranks_per_node if script.per_node else 1)
        self.is_stopping = self.has_ended_a_shell = False
        self.told: set[int] = set()  # the processes that have had the notice
        self.awaits_orphans = False
        self.has_handler = False  # whether any of its processes was ever seen to handle the notice
        self._next_search = 0.0
        self._signals_taken = tempfile.TemporaryFile()  # noqa: SIM115

    def _before_release(self, standby: StandbyKeeper) -> None:
        try:
            if files := workspace.files_of(self.run):
                files.refuse_changes()
        except (UserError, OSError):  # a fresh process will say so
            standby.end()
        if self.rank:
            time.sleep(HEAD_START_SECONDS)

    def _prepare_rank(self) -> Sequence[str]:
        os.setpgid(0, 0)  # a script's `kill 0` is for its own processes
        is_scheduled = protocol.RANK not in os.environ
        if is_scheduled and self.notice not in (signal.SIGTERM, None):
            os.environ[redirect.SHIELD] = "1"
        os.environ[probes.PROBES] = probes.__file__
        os.environ[probes.SIGNALS] = f"/proc/{os.getppid()}/fd/{self._signals_taken.fileno()}"
        if self.place.rank:  # watching one task's files is enough
            os.environ.pop(probes.LOADS, None)
        set_variables(self.script, self.run, self.attempt, self.place)
        try:
            os.chdir(self.script.folder)
        except OSError as error:
            self._record_failure("error", f"Cannot enter {self.script.folder} on {self.node}: {error.strerror}.")
            os._exit(EXIT_FAILED)
        for number in STOP_SIGNALS:  # a shell ignores INT for what it starts in the background
            signal.signal(number, signal.SIG_DFL)
        if is_scheduled and self.notice != TIME_LIMIT_WARNING:  # some sites send it to every process of the job
            signal.signal(TIME_LIMIT_WARNING, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_SETMASK, set())
        return words_for(self.program.command, self.script, self.run, self.place)

    def _keep(self, child: int) -> int:
        """Exits with 0 also after a failure, and only after its Sessions: anything else could end the survivors."""
        while not os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            self._await_signal(child)
        is_deaf = self.notice is not None and processes.ignores(child, self.notice) and not self.has_handler
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if late := signal.sigtimedwait(STOP_SIGNALS, 0 if self._is_surely_a_fault(code) else LATE_SIGNAL_SECONDS):
            self._handle(late, child)
        if code == 0 and not self.listeners and self.notice and self.notice in self._signals_taken.read():
            self.is_stopping, is_deaf = True, False
        if code == 0 or self.is_stopping:
            self._await_orphans(child)
        self._record_end(code, is_deaf)
        self._await_orphans(child)
        return 0

    def _is_surely_a_fault(self, code: int) -> bool:
        """Whether a stop signal that is still on its way would change nothing."""
        if code in (0, -signal.SIGKILL):
            return code != 0
        return any(isinstance(event, Failed) for event in rank_events(self.run, self.attempt))

    def _await_signal(self, child: int) -> None:
        super()._await_signal(child)
        _reap_orphans(child)

    def _await_orphans(self, child: int) -> None:
        """A wrapper may die while its script saves, and a rank may have started the others."""
        while self._live_listeners() or (self.awaits_orphans and self._children()):
            if self.awaits_orphans:
                self._give_notice()
            self._await_signal(child)

    def _handle(self, info: signal.struct_siginfo, child: int) -> None:
        if info.si_signo == STOPPING:
            self._end_shells()
        super()._handle(info, child)

    def _look(self) -> None:
        super()._look()
        if (now := time.monotonic()) >= self._next_search:
            self._next_search = now + min(now - self._start_time, MAX_SEARCH_SECONDS)
            self._search_for_handler()

    def _report_hang(self) -> None:
        """A script without a Session has its stacks written to its log for it."""
        super()._report_hang()
        with suppress(OSError):
            for stack in [] if self._live_listeners() else self._collect_stacks():
                lines = [f'  File "{each.file}", line {each.line} in {each.function}' for each in stack.frames]
                whose = "a loader worker" if stack.is_of_worker else f"rank {stack.rank}"
                print(f"Stack of {whose} (most recent call first):", *lines, sep="\n", file=sys.stderr, flush=True)

    def _search_for_handler(self) -> None:
        """Also before the notice, which a scheduler may deliver first: a handler may begin by ignoring its signal."""
        if self.notice and not self.has_handler:
            below = psutil.Process().children(recursive=True)
            self.has_handler = any(processes.handles(each.pid, self.notice) for each in below)

    def _pass_on(self, number: int, child: int) -> None:
        """Signals a `Session` directly. Any other command gets its notice, or is killed if it takes none."""
        if sessions := self._live_listeners():
            self._end_shells()
            send({number}, sessions)
        elif self.notice:
            self.is_stopping = self.awaits_orphans = True
            self._search_for_handler()
            self._give_notice()
        elif number != TIME_LIMIT_WARNING:
            self.is_stopping = True
            processes.signal_descendants(os.getpid(), signal.SIGKILL)

    def _give_notice(self) -> None:
        """Signals our children and the commands of shells, once each. Loader workers are spared for the save."""
        if self.notice and not self._live_listeners():
            commands = {each.pid for each in _with_commands_of_shells(self._children()) if not _is_tee(each)}
            self._end_shells()
            send({self.notice}, commands - self.told)
            self.told |= commands

    def _end_shells(self) -> None:
        """So that none goes on with its next command. After INT it would, if the present one handles that."""
        self.is_stopping = True
        shells = {each.pid for each in _with_commands_of_shells(self._children()) if _is_shell(each)}
        send({self.notice if self.notice and self.notice != signal.SIGINT else signal.SIGTERM}, shells - self.told)
        self.told |= shells
        self.has_ended_a_shell |= bool(shells)

    def _children(self) -> list[psutil.Process]:
        return [child for child in psutil.Process().children() if child.pid != self.cleaner]

    def _rank_of(self, pid: int) -> int:
        with suppress(psutil.Error, KeyError, ValueError):
            return int(psutil.Process(pid).environ()["RANK"])
        return self.first_rank

    def _record_end(self, code: int, is_deaf: bool) -> None:
        """What a Session has recorded wins over the exit code, which may be that of torchrun or of `tee`."""
        said = [type(event) for event in self._events_of_sessions()]
        progress = read_progress(self.run, self.attempt)
        # A script may skip Python's teardown with os._exit, and then its Session records nothing.
        loops_have_ended = said.count(Completed) >= len(self.listeners) or (progress and progress.has_saved_last_step)
        if Stopped in said or (self.has_ended_a_shell and self.listeners):  # it may have had more to start
            self._record(Exited(finished=False))
        elif Completed in said and loops_have_ended and code in (0, -signal.SIGABRT):  # gloo can abort at the exit
            self._record(Exited(finished=True))
        elif self.is_stopping:
            self._record(Exited(finished=code == 0 and is_deaf and not self.listeners))
        elif code == 0 and loops_have_ended:
            self._record(Exited(finished=True))
        else:
            self._fail(code)

    def _events_of_sessions(self) -> Sequence[Event]:
        if self.script.per_node or len(self.listeners) > 1:  # the command has numbered its ranks itself
            return rank_events(self.run, self.attempt)
        return read_events(self.run.rank_file(self.attempt, self.first_rank))

    def _fail(self, code: int) -> None:
        text = self.output.read(nccl.OUTPUT_BYTES)
        output, rank = _last_lines(text[-OUTPUT_BYTES:]), self.first_rank
        if self.script.per_node and (cause := _TORCHRUN_CAUSE.search(output)):
            rank, code = int(cause["rank"]), int(cause["code"])
        kind, message = self._describe_exit(code)
        if code == 0:
            message = f"The command of rank {rank} exited with code 0 before its Session's loop had ended."
        elif kind == "crashed":
            error = _last_error(output)
            message = f"The command exited with code {code}" + (f": {error[:500]}" if error else ".")
            if self.script.ranks > 1 and is_lost_peer(error):
                kind = "peer"
        hardware = -code in HARDWARE_SIGNALS or bool(HARDWARE.search(message))
        if abort := nccl.explain_abort(code, text):
            kind, message, hardware = abort.kind, abort.message, abort.hardware
        self._record(Failed(kind=kind, message=message, rank=rank, node=self.node, traceback=output, hardware=hardware))


def _last_error(output: str) -> str:
    """The last exception but torchrun's own, or else the last line."""
    errors = [error for error in _EXCEPTION.findall(output) if "ChildFailedError" not in error]
    return errors[-1] if errors else output.rpartition("\n")[2]


def _with_commands_of_shells(parents: list[psutil.Process]) -> Iterator[psutil.Process]:
    """The processes, and for a shell its commands, since it passes no signal on."""
    for process in parents:
        yield process
        with suppress(psutil.Error):
            yield from _with_commands_of_shells(process.children() if _is_shell(process) else [])


def _is_shell(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return os.path.basename(process.exe()) in SHELLS
    return False


def _is_tee(process: psutil.Process) -> bool:
    """`tee` is spared for the script's last output."""
    with suppress(psutil.Error):
        return process.name() == "tee"
    return False


def _reap_orphans(child: int) -> None:
    """Collects the adopted processes that have ended. The command itself is left, since it is yet to be looked at."""
    with suppress(ChildProcessError):
        while (ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)) and ended.si_pid != child:
            os.waitpid(ended.si_pid, 0)


def _last_lines(text: str) -> str:
    """The end of the output as a terminal would show it: without colours, and with only a progress bar's last state."""
    plain = re.sub(r"\x1b\[[\d;]*[A-Za-z]", "", text).rstrip()
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in plain.split("\n")[-OUTPUT_LINES:])
