"""Starts the ranks, watches them, and starts them again until the run ends or leaves this allocation."""

import logging
import math
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Protocol

from launcher.config.durations import to_seconds
from launcher.runs import protocol
from launcher.runs.directory import Run
from launcher.runs.events import rank_events, read_progress
from launcher.runs.heartbeat import Watchdog
from launcher.runs.protocol import CLEAN_ENDS, DUMP_STACKS, STOP_SIGNALS, Failed, Failure
from launcher.supervisor.allocation import Allocation
from launcher.supervisor.attempts import OpenAttempt
from launcher.supervisor.decision import Decision
from launcher.supervisor.program import Program

POLL_SECONDS = 0.05
LOOK_SECONDS = 0.5  # between looks at the run directory
REPORT_SECONDS = 2.0  # for the other ranks to record their side of a failure, and for stacks to be written
EXIT_SECONDS = 20.0  # for the ranks to exit once their work is saved

Process = subprocess.Popen[bytes]

log = logging.getLogger(__name__)


class Ranks(Protocol):
    """Where the ranks run: on this machine, or on an allocation's nodes."""

    def start(self, program: Program, environment: dict[str, str]) -> list[Process]: ...

    def kill(self, process: Process) -> None: ...


class Supervisor:
    def __init__(
        self,
        run: Run,
        submission: int,
        program: Program,
        ranks: Ranks,
        allocation: Allocation | None = None,
        on_look: Callable[[], None] = lambda: None,
    ) -> None:
        self.run, self.submission, self.program, self.ranks = run, submission, program, ranks
        self.allocation, self.on_look = allocation, on_look
        self.config, self.identity = run.config(), run.identity()
        self.signals: list[int] = []

    def __call__(self) -> Decision:
        with self._noting_signals():
            while (decision := self._attempt()).action == "restart":
                pass
        return decision

    def _attempt(self) -> Decision:
        attempt = OpenAttempt(self.run, self.submission, self.config.resources.ranks, self.allocation, supervised=True)
        variables = {
            protocol.RUN: str(self.run.path),
            protocol.RUN_ID: self.identity or "",
            protocol.ATTEMPT: str(attempt.number),
        }
        processes = self.ranks.start(self.program, variables)
        try:
            failure = _Watch(self, attempt, processes).wait()
        finally:
            for process in processes:
                if process.poll() is None:
                    self.ranks.kill(process)
        return attempt.close(bool(self.signals), failure)

    @contextmanager
    def _noting_signals(self) -> Iterator[None]:
        def note(number: int, frame: FrameType | None) -> None:
            self.signals.append(number)

        # A closed terminal should save too, unless the user has asked for nohup.
        hangup = set() if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else {signal.SIGHUP}
        numbers = STOP_SIGNALS | hangup if threading.current_thread() is threading.main_thread() else frozenset()
        previous = {number: signal.signal(number, note) for number in numbers}
        signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)


class _Watch:
    """Watches the ranks of one attempt."""

    def __init__(self, supervisor: Supervisor, attempt: OpenAttempt, processes: list[Process]) -> None:
        self.supervisor, self.run, self.attempt, self.processes = supervisor, supervisor.run, attempt, processes
        self.hang_seconds = to_seconds(supervisor.config.recovery.hang_timeout)
        self.watchdog = Watchdog(self.run, self.hang_seconds)
        self.is_cancelled = self.is_stopping = self.has_hung = False
        self.deadline = math.inf

    def wait(self) -> Failure | None:
        """Returns when the ranks have ended or should be killed, with a failure that they could not record."""
        signals, next_look = self.supervisor.signals, 0.0
        while any(process.poll() is None for process in self.processes) and time.monotonic() < self.deadline:
            time.sleep(POLL_SECONDS)
            if (signals or self.is_cancelled) and not self.is_stopping:
                self._ask_ranks_to_stop()
                if read_progress(self.run, self.attempt.number) is None:
                    return None  # still starting, so there is nothing to save
            if signals.count(signal.SIGINT) > 1:
                break
            if time.monotonic() >= next_look:
                next_look = time.monotonic() + LOOK_SECONDS
                self.supervisor.on_look()
                with suppress(OSError):  # a network file system's hiccup must not end the ranks
                    self._look()
        return self._unrecorded_failure()

    def _ask_ranks_to_stop(self) -> None:
        self.is_stopping = True
        if self.supervisor.allocation is None:  # a scheduler signals the ranks itself
            self._signal_ranks(signal.SIGTERM)
        self.attempt.requeue_if_job_is_ending()
        if signal.SIGINT in self.supervisor.signals:
            log.warning("Saving after this step. A second Ctrl-C leaves at once.")

    def _look(self) -> None:
        events = rank_events(self.run, self.attempt.number)
        if self.supervisor.allocation is None:
            self.is_cancelled = self.run.submission_file(self.attempt.submission, "cancel").exists()
        if any(isinstance(event, Failed) for event in events) or any(process.poll() for process in self.processes):
            self._kill_within(REPORT_SECONDS)
        elif any(isinstance(event, CLEAN_ENDS) for event in events):
            self._kill_within(EXIT_SECONDS)
        elif not self.has_hung and self.watchdog.has_tripped(not self.run.progress_file(self.attempt.number).exists()):
            self.has_hung = True
            self._signal_ranks(DUMP_STACKS)
            self._kill_within(REPORT_SECONDS)

    def _unrecorded_failure(self) -> Failure | None:
        if self.has_hung:
            seconds = f"{self.hang_seconds:g}"
            return Failure("hung", f"No progress for {seconds} s (recovery.hang_timeout). The logs have the stacks.")
        if any(isinstance(event, CLEAN_ENDS) for event in rank_events(self.run, self.attempt.number)):
            return None
        codes = sorted({process.poll() or 0 for process in self.processes})
        return Failure("killed", f"The ranks ended without saying why (exit codes {codes}). See the logs.")

    def _kill_within(self, seconds: float) -> None:
        self.deadline = min(self.deadline, time.monotonic() + seconds)

    def _signal_ranks(self, number: int) -> None:
        for process in self.processes:
            process.send_signal(number)


def with_threads(environment: dict[str, str], threads: int) -> dict[str, str]:
    """The ranks' whole environment. Left to itself, every rank would start a thread per core of the node."""
    return {"OMP_NUM_THREADS": str(max(1, threads)), **os.environ, **environment}
