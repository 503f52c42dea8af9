"""Starts the ranks, watches them, and starts them again until the run ends or leaves this allocation."""

import logging
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Protocol

from launcher.backends.attempts import OpenAttempt
from launcher.backends.decision import Decision
from launcher.backends.processes import DUMP_STACKS, STOP_SIGNALS
from launcher.backends.scheduler import Allocation
from launcher.config.durations import to_seconds
from launcher.runs.directory import Run
from launcher.runs.heartbeat import Watchdog
from launcher.runs.history import Failure, rank_records, read_progress

POLL_SECONDS = 0.05
LOOK_SECONDS = 0.5  # between looks at the run directory
LAST_WORDS_SECONDS = 2.0  # for the other ranks to record their side of a failure, and for stacks to be written
EXIT_SECONDS = 20.0  # for the ranks to exit once their work is saved

_CLEAN_ENDS = {"completed", "stopped"}

log = logging.getLogger(__name__)


class Ranks(Protocol):
    """How a back end runs the ranks."""

    def start(self, environment: dict[str, str]) -> list[subprocess.Popen[bytes]]: ...

    def kill(self, process: subprocess.Popen[bytes]) -> None: ...


class Supervisor:
    def __init__(
        self,
        run: Run,
        submission: int,
        ranks: Ranks,
        allocation: Allocation | None = None,
        on_look: Callable[[], None] = lambda: None,
    ) -> None:
        self.run, self.submission, self.ranks, self.allocation, self.on_look = (
            run,
            submission,
            ranks,
            allocation,
            on_look,
        )
        self.config = run.config()
        self.signals: list[int] = []

    def __call__(self) -> Decision:
        with self._noting_signals():
            while True:
                attempt = OpenAttempt(self.run, self.submission, self.config.resources.ranks, self.allocation, True)
                processes = self.ranks.start(
                    {"LAUNCHER_RUN": str(self.run.path), "LAUNCHER_ATTEMPT": str(attempt.number)}
                )
                try:
                    failure = self._watch(attempt, processes)
                finally:
                    for process in processes:
                        if process.poll() is None:
                            self.ranks.kill(process)
                decision = attempt.close(bool(self.signals), failure)
                if decision.action != "restart":
                    return decision

    def _watch(self, attempt: OpenAttempt, processes: list[subprocess.Popen[bytes]]) -> Failure | None:
        """Returns when the ranks have ended or should be killed, with a failure that they could not record."""
        limit = to_seconds(self.config.recovery.hang_timeout)
        watchdog = Watchdog(self.run, limit)
        heeded, cancelled, next_look, deadline = False, False, 0.0, float("inf")
        while any(process.poll() is None for process in processes):
            time.sleep(POLL_SECONDS)
            now = time.monotonic()
            if (self.signals or cancelled) and not heeded:
                heeded = True
                if self.allocation is None:  # SLURM signals the ranks itself
                    _signal_all(processes, signal.SIGTERM)
                attempt.heed_slurm()
                if not read_progress(self.run, attempt.number):
                    return None  # still starting, so there is nothing to save
                if signal.SIGINT in self.signals:
                    log.warning("Saving after this step. A second Ctrl-C leaves at once.")
            if self.signals.count(signal.SIGINT) > 1 or now > deadline:
                break
            if now < next_look:
                continue
            next_look = now + LOOK_SECONDS
            self.on_look()
            try:
                events = self._events(attempt)
                cancelled = self.allocation is None and self.run.submission_file(self.submission, "cancel").exists()
                starting = not self.run.attempt_file(attempt.number, "progress.json").exists()
            except OSError:  # a network file system's hiccup must not end the ranks
                continue
            if "failed" in events or any(process.poll() for process in processes):
                deadline = min(deadline, now + LAST_WORDS_SECONDS)
            elif events & _CLEAN_ENDS:
                deadline = min(deadline, now + EXIT_SECONDS)
            elif watchdog.has_tripped(starting):
                _signal_all(processes, DUMP_STACKS)
                time.sleep(LAST_WORDS_SECONDS)
                return Failure(
                    "hung", f"No progress for {limit:g} s (recovery.hang_timeout). The logs have the stacks."
                )
        if self._events(attempt) & _CLEAN_ENDS:
            return None
        codes = sorted({process.poll() or 0 for process in processes})
        return Failure("killed", f"The ranks ended without saying why (exit codes {codes}). See the logs.")

    def _events(self, attempt: OpenAttempt) -> set[str]:
        return {record["event"] for record in rank_records(self.run, attempt.number)}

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


def _signal_all(processes: list[subprocess.Popen[bytes]], number: int) -> None:
    for process in processes:
        process.send_signal(number)


def with_threads(environment: dict[str, str], threads: int) -> dict[str, str]:
    """Left to itself, every rank would start a thread per core of the node."""
    return {"OMP_NUM_THREADS": str(max(1, threads)), **os.environ, **environment}
