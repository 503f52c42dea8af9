"""Starts the ranks, watches them, and starts them again until the run ends or leaves this allocation."""

import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from launcher.runs import protocol
from launcher.runs.directory import Run
from launcher.runs.logs import append_line
from launcher.runs.protocol import STOP_SIGNALS, TIME_LIMIT_WARNING
from launcher.supervisor.allocation import Allocation
from launcher.supervisor.attempts import OpenAttempt
from launcher.supervisor.decision import Decision
from launcher.supervisor.loggers import LAST_SECONDS, Loggers
from launcher.supervisor.ports import Ports
from launcher.supervisor.program import Program
from launcher.supervisor.ranks import Process, Ranks
from launcher.supervisor.standbys import Standbys
from launcher.supervisor.usage_curves import UsageCurves
from launcher.supervisor.watch import Watch

log = logging.getLogger(__name__)


class Supervisor:
    def __init__(
        self,
        run: Run,
        submission: int,
        program: Program,
        ranks: Ranks,
        allocation: Allocation | None = None,
        remarks: Sequence[str] = (),
        variables: Mapping[str, str] | None = None,
    ) -> None:
        """`variables` are for all processes of the run."""
        self.run, self.submission, self.program, self.ranks = run, submission, program, ranks
        self.allocation, self.remarks = allocation, remarks
        self.variables = variables or {}
        self.identity = run.identity()
        self.signals: list[int] = []
        self.processes: list[Process] = []
        self.is_warned = False
        self.attempt_number = 0
        self.standbys: Standbys | None = None
        self._ports = Ports()

    def __call__(self) -> Decision:
        with noting_signals(self.note_signal):
            loggers, action = Loggers(self.run, self.run.config().loggers), None
            (curves := UsageCurves(self.run)).start()
            try:
                while (decision := self._attempt()).action == "restart" and self._is_in_charge():
                    pass
                action = decision.action
            finally:
                if self.standbys:
                    self.standbys.dismiss()
                self._ports.close()
                curves.ended.set()
                loggers.close(action, LAST_SECONDS if self.has_its_run() else 0)
        return decision

    def _attempt(self) -> Decision:
        size = self.ranks.size
        attempt = OpenAttempt(self.run, self.submission, size, self.allocation, supervised=True, remarks=self.remarks)
        self.attempt_number = attempt.number
        program = attempt.script.resuming(self.program) if attempt.script else self.program
        _mark_start_in_logs(attempt, is_resuming=program is not self.program)
        last_variables = attempt.script.probe_variables() if attempt.script else {}
        port, next_port = self._ports.advance()
        next_variables = self._variables(attempt.number + 1, next_port)
        released, self.standbys = self.standbys, Standbys(attempt, self.ranks, self.program, next_variables)
        watch = Watch(attempt, self.signals, self._is_in_charge, self.standbys.tend)
        processes = released.release(attempt, program, last_variables) if released else []
        processes = processes or self.ranks.start(program, self._variables(attempt.number, port) | last_variables)
        self.processes = processes
        try:
            failure = watch.wait(processes)
        finally:
            for process in processes:
                if process.poll() is None:
                    self.ranks.kill(process)
        if not self._is_in_charge():
            log.info("%s has been deleted, replaced or taken over, so its ranks were ended.", self.run.path)
            return Decision("cancel", "cancelled")
        attempt.is_warned = self.is_warned
        return attempt.close(bool(self.signals), failure)

    def _variables(self, attempt: int, port: int) -> dict[str, str]:
        own = {protocol.RUN: str(self.run.path), protocol.RUN_ID: self.identity or "", protocol.ATTEMPT: str(attempt)}
        meeting = {"MASTER_ADDR": self.ranks.address(), "MASTER_PORT": str(port)} if self.program.script else {}
        return {**self.variables, **own, **meeting}

    def has_its_run(self) -> bool:
        """Whether the directory still holds the run that this supervisor was started for."""
        return self.run.identity() == self.identity and self.run.exists()

    def _is_in_charge(self) -> bool:
        """Whether no other supervisor has taken over, as one does when the scheduler has lost this node."""
        return self.has_its_run() and not self.run.attempt_file(self.attempt_number + 1).exists()

    def _pass_warning_on(self) -> None:
        """Sends the time limit's warning to the ranks, since a site may warn the batch script alone."""
        self.is_warned = True
        for process in self.processes:
            process.send_signal(TIME_LIMIT_WARNING)

    def note_signal(self, number: int) -> None:
        if self.allocation and number == TIME_LIMIT_WARNING:
            self._pass_warning_on()
        else:
            self.signals.append(number)


@contextmanager
def noting_signals(note: Callable[[int], None]) -> Iterator[None]:
    """Has `note` called for each stop signal. Only the main thread can, so in a pack that one tells the others."""
    # A closed terminal should save too, unless the user has asked for nohup.
    hangup = set() if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else {signal.SIGHUP}
    numbers = STOP_SIGNALS | hangup if threading.current_thread() is threading.main_thread() else frozenset()
    previous = {number: signal.signal(number, lambda number, frame: note(number)) for number in numbers}
    signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _mark_start_in_logs(attempt: OpenAttempt, is_resuming: bool) -> None:
    """One line between the outputs of two attempts."""
    if attempt.previous is None:
        return
    checkpoint = f", from {attempt.script.checkpoint}" if attempt.script and is_resuming else ""
    line = f"--- launcher: attempt {attempt.number} starts at {time.strftime('%Y-%m-%d %H:%M:%S')}{checkpoint}"
    line += f"; the last one ended: {attempt.previous.reason or 'lost'}"
    for task in range(attempt.tasks):
        with suppress(OSError):
            append_line(attempt.run.rank_log(task), line)
