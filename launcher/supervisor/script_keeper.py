"""The keeper of a user's command, which may know nothing of launcher.

It turns a stop signal into the notice that the command expects, and tells from its exit what has become of the work.
"""

import os
import re
import signal
from collections.abc import Sequence
from contextlib import suppress

import psutil

from launcher.config.words import SHELLS
from launcher.runs import protocol, redirect
from launcher.runs.events import read_events
from launcher.runs.protocol import EXIT_FAILED, STOP_SIGNALS, TIME_LIMIT_WARNING, Completed, Exited, Failed, Stopped
from launcher.supervisor import nccl, processes
from launcher.supervisor.faults import HARDWARE, PEER_SECONDS, is_lost_peer
from launcher.supervisor.keeper import AWAITED, Keeper, describe_exit, reap, send
from launcher.supervisor.program import Program, Script
from launcher.supervisor.script_start import Place, set_variables, words_for

LATE_SIGNAL_SECONDS = 0.2  # a signal to the whole job can end the command before it has reached its keeper
OUTPUT_BYTES = 12_000
OUTPUT_LINES = 80  # torchrun's own summary takes half of them

_EXCEPTION = re.compile(r"^(?:\[rank\d+\]: ?)?([\w.]*(?:Error|Exception|Interrupt)\b.*)", re.MULTILINE)
_TORCHRUN_CAUSE = re.compile(r"Root Cause .*?rank +: (?P<rank>\d+).*?exitcode +: (?P<code>-?\d+)", re.DOTALL)


def keeper_for(program: Program, place: Place) -> Keeper:
    return ScriptKeeper(program, program.script, place) if program.script else Keeper(program, place.rank, place.node)


class ScriptKeeper(Keeper):
    def __init__(self, program: Program, script: Script, place: Place) -> None:
        super().__init__(program, place.rank, place.node)
        self.script, self.place = script, place
        self.events = self.run.keeper_file(self.attempt, place.rank)
        self.notice = signal.Signals[script.notice] if script.notice else None
        self.first_rank = place.rank * (script.ranks_per_node if script.per_node else 1)
        self.is_stopping = False
        self.told: set[int] = set()  # the processes that have had the notice

    def _prepare_rank(self) -> Sequence[str]:
        is_scheduled = protocol.RANK not in os.environ
        if is_scheduled and self.notice not in (signal.SIGTERM, None):
            os.environ[redirect.SHIELD] = "1"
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

    def _wait_for(self, child: int) -> int | None:
        """Waits for the command, and after a notice for its orphans too: a wrapper may die while its script saves."""
        code = super()._wait_for(child)
        if code is not None and (late := signal.sigtimedwait(STOP_SIGNALS, LATE_SIGNAL_SECONDS)):
            self._handle(late, child)
        while code is not None and self.is_stopping and self._children():
            self._give_notice()
            if not self._handle(signal.sigwaitinfo(AWAITED), child):
                return None
            reap(child)
        return code

    def _pass_on(self, number: int, child: int) -> None:
        """Signals a `Session` directly. Any other command gets its notice, or is killed if it takes none."""
        self.listeners = set(filter(psutil.pid_exists, self.listeners))
        if self.listeners:
            self.is_stopping = True
            send({number}, self.listeners)
        elif self.notice:
            self.is_stopping = True
            self._give_notice()
        elif number != TIME_LIMIT_WARNING:
            self.is_stopping = True
            processes.signal_descendants(os.getpid(), signal.SIGKILL)

    def _give_notice(self) -> None:
        """Signals our children and the commands of shells, once each. Loader workers are spared for the save."""
        if self.listeners or self.notice is None:
            return
        pids = {pid for child in self._children() for pid in _with_its_commands(child)} - self.told
        self.told |= pids
        send({self.notice}, pids)

    def _children(self) -> list[psutil.Process]:
        return [child for child in psutil.Process().children() if child.pid != self.cleaner]

    def _dump_stacks(self, pids: set[int]) -> None:
        """Asks only a `Session` for its stacks, since that signal means something else to other scripts."""
        super()._dump_stacks(self.listeners)

    def _conclude(self, code: int) -> int:
        # What a Session has recorded wins over the exit code, which may be that of torchrun.
        ranks = {0, self.first_rank}
        said = {type(event) for rank in ranks for event in read_events(self.run.rank_file(self.attempt, rank))}
        if Stopped in said:
            finished = False
        elif Completed in said and code in (0, -signal.SIGABRT):  # gloo's threads can abort a process as it exits
            finished = True
        elif self.is_stopping or code == 0:
            finished = not self.is_stopping
        else:
            return self._fail(code)
        self._record(Exited(finished=finished))
        return 0

    def _fail(self, code: int) -> int:
        text = self.output.read(nccl.OUTPUT_BYTES)
        output, rank = _last_lines(text[-OUTPUT_BYTES:]), self.first_rank
        if self.script.per_node and (cause := _TORCHRUN_CAUSE.search(output)):
            rank, code = int(cause["rank"]), int(cause["code"])
        kind, message = describe_exit(code)
        if kind == "crashed":
            error = _last_error(output)
            message = f"The command exited with code {code}" + (f": {error[:500]}" if error else ".")
            if self.script.ranks > 1 and is_lost_peer(error):
                kind = "peer"
        hardware = kind == "killed" or bool(HARDWARE.search(message))
        if abort := nccl.explain_abort(code, text):
            kind, message, hardware = abort.kind, abort.message, abort.hardware
        self._record(Failed(kind=kind, message=message, rank=rank, node=self.node, traceback=output, hardware=hardware))
        if kind == "peer":  # our exit would make the scheduler end the rank that has yet to report the cause
            signal.sigtimedwait({signal.SIGTERM}, PEER_SECONDS)
        return EXIT_FAILED


def _last_error(output: str) -> str:
    """The last exception but torchrun's own, or else the last line."""
    errors = [error for error in _EXCEPTION.findall(output) if "ChildFailedError" not in error]
    return errors[-1] if errors else output.rpartition("\n")[2]


def _with_its_commands(process: psutil.Process) -> set[int]:
    """A process, and for a shell its commands, since it passes no signal on. `tee` is spared for the last output."""
    with suppress(psutil.Error):
        if process.name() == "tee":
            return set()
        if os.path.basename(process.exe()) in SHELLS:
            return {process.pid}.union(*map(_with_its_commands, process.children()))
    return {process.pid}


def _last_lines(text: str) -> str:
    """The end of the output as a terminal would show it: without colours, and with only a progress bar's last state."""
    plain = re.sub(r"\x1b\[[\d;]*[A-Za-z]", "", text).rstrip()
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in plain.split("\n")[-OUTPUT_LINES:])
