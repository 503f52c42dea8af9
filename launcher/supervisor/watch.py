"""Watches the ranks of one attempt, until they have ended or should be killed."""

import logging
import math
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress

from launcher.config.durations import to_seconds
from launcher.runs.events import first_failure, rank_events, read_progress, record_event
from launcher.runs.heartbeat import Watchdog, last_beat
from launcher.runs.logs import DEBUGGER_PROMPT, Tail
from launcher.runs.protocol import (
    CLEAN_ENDS,
    DUMP_STACKS,
    TIME_LIMIT_WARNING,
    Aborting,
    CanRescue,
    Failed,
    Failure,
    RankEvent,
    Rescued,
    Rescuing,
)
from launcher.supervisor.attempts import OpenAttempt
from launcher.supervisor.hangs import describe_hang
from launcher.supervisor.program import RESCUE_SECONDS

POLL_SECONDS = 0.05
LOOK_SECONDS = 0.5  # between looks at the run directory
REPORT_SECONDS = 2.0  # for the other ranks to record their side of a failure, and for stacks to be written
ANSWER_SECONDS = 10.0  # for the survivors of a fault to begin saving
EXIT_SECONDS = 20.0  # for the ranks to exit once their work is saved

Process = subprocess.Popen[bytes]

log = logging.getLogger(__name__)


class Watch:
    """Watches a Job's ranks. `signals` grows as the supervisor receives them."""

    def __init__(self, attempt: OpenAttempt, signals: list[int], is_in_charge: Callable[[], bool]) -> None:
        self.attempt, self.run, self.signals, self.is_in_charge = attempt, attempt.run, signals, is_in_charge
        self.hang_seconds = to_seconds(attempt.config.recovery.hang_timeout)
        self.watchdog = Watchdog(self._stamp, self.hang_seconds)
        self.processes: list[Process] = []
        self.is_stopping = self.is_cancelled = self.has_hung = False
        self.deadline = math.inf
        self.fault_time: float | None = None

    def wait(self, processes: list[Process]) -> Failure | None:
        """Waits for the ranks to end, or for the time to kill them. Returns a failure that they could not record."""
        self.processes, next_look = processes, 0.0
        while any(process.poll() is None for process in processes) and time.monotonic() < self.deadline:
            time.sleep(POLL_SECONDS)
            if self.signals and not self.is_stopping:
                self._stop()
            if self.signals.count(signal.SIGINT) > 1:
                break
            if time.monotonic() >= next_look:
                next_look = time.monotonic() + LOOK_SECONDS
                with suppress(OSError):  # a network file system's hiccup must not end the ranks
                    self._look()
        return self._unrecorded_failure()

    def _stop(self) -> None:
        self.is_stopping = True
        if self.attempt.allocation is None:  # a scheduler signals the ranks itself
            self._signal_ranks(signal.SIGTERM)
        if self.is_in_charge():
            self.attempt.requeue_if_job_is_ending()
        self._kill_within(self._seconds_to_save())
        if signal.SIGINT in self.signals:
            log.warning("Saving first. A second Ctrl-C leaves at once.")

    def _look(self) -> None:
        if not self.is_in_charge():
            self._kill_within(0)
            return
        if not self.is_cancelled and self.attempt.is_cancelled:
            self.is_cancelled = True
            if self.attempt.allocation is None:
                self._stop()
            else:  # `launcher cancel` may be out of the scheduler's reach. srun would answer TERM with KILL
                self._signal_ranks(TIME_LIMIT_WARNING)
        events = rank_events(self.run, self.attempt.number)
        has_failed = any(isinstance(event, Failed) for event in events) or any(each.poll() for each in self.processes)
        if has_failed or self.has_hung:
            self._end_after_fault(events)
        elif self._work_is_saved(events):
            self._kill_within(EXIT_SECONDS)
        elif self._shows_no_progress() and not self._is_in_the_debugger():
            self.has_hung = True
            self._ask_for_stacks()
            self._end_after_fault(events)

    def _end_after_fault(self, events: list[RankEvent]) -> None:
        """Records `Aborting`, which tells the survivors to save, and has them killed once they have done so."""
        if self.fault_time is None:
            self.fault_time = time.monotonic()
            record_event(self.run.attempt_file(self.attempt.number), Aborting())
        if time.monotonic() - self.fault_time < self._seconds_to_rescue(events):
            return
        failure = first_failure(events)
        is_explained = failure is not None and failure.kind != "peer" and not self.has_hung
        self._kill_within(0 if is_explained else REPORT_SECONDS)

    def _seconds_to_rescue(self, events: list[RankEvent]) -> float:
        """How long after the fault the survivors may still take, by how far they have got."""
        rescues = [event for event in events if isinstance(event, Rescued) and event.is_final]
        if any(each.why_not is None for each in rescues):
            return 0
        done = {event.rank for event in events if isinstance(event, Failed)} | {each.rank for each in rescues}
        awaited = {event.rank for event in events if isinstance(event, CanRescue)} - done
        if any(isinstance(event, Rescuing) and event.rank in awaited for event in events):
            return RESCUE_SECONDS
        return ANSWER_SECONDS if awaited else 0

    def _seconds_to_save(self) -> float:
        return math.inf if read_progress(self.run, self.attempt.number) else 0  # while starting, it has nothing to save

    def _work_is_saved(self, events: list[RankEvent]) -> bool:
        return any(isinstance(event, CLEAN_ENDS) for event in events)

    def _stamp(self) -> object:
        return last_beat(self.run)

    def _shows_no_progress(self) -> bool:
        return self.watchdog.has_tripped(starting=not self.run.progress_file(self.attempt.number).exists())

    def _is_in_the_debugger(self) -> bool:
        return self.attempt.allocation is None and Tail(self.run.rank_log(0)).read(100).endswith(DEBUGGER_PROMPT)

    def _ask_for_stacks(self) -> None:
        self._signal_ranks(DUMP_STACKS)

    def _describe_hang(self) -> Failure:
        summary = f"No progress for {self.hang_seconds:g} s (recovery.hang_timeout). The logs have the stacks."
        return describe_hang(summary, rank_events(self.run, self.attempt.number), self.attempt.ranks)

    def _unrecorded_failure(self) -> Failure | None:
        if self.has_hung:
            return self._describe_hang()
        if self._work_is_saved(rank_events(self.run, self.attempt.number)):
            return None
        codes = sorted({process.poll() or 0 for process in self.processes})
        return Failure("killed", f"The ranks ended without saying why (exit codes {codes}). See the logs.")

    def _kill_within(self, seconds: float) -> None:
        self.deadline = min(self.deadline, time.monotonic() + seconds)

    def _signal_ranks(self, number: int) -> None:
        for process in self.processes:
            process.send_signal(number)
