"""What a rank tells its supervisor while it works: signs of life, and from rank 0 the progress record."""

import logging
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import TypeVar

from launcher.core.attempt import RankAttempt
from launcher.errors import UserError
from launcher.runs.events import read_progress, write_progress
from launcher.runs.heartbeat import Heartbeat
from launcher.runs.protocol import ProgressRecord

Batch = TypeVar("Batch")

PHASES = ("start-up", "data", "compute", "validation", "saving")

REPORT_SECONDS = 1.0

log = logging.getLogger(__name__)


class Stopwatch:
    def __init__(self, start_up_seconds: float = 0.0) -> None:
        self.seconds = dict.fromkeys(PHASES, 0.0) | {"start-up": start_up_seconds}
        self._phase, self._since = "start-up", time.perf_counter()

    def switch(self, phase: str) -> None:
        now = time.perf_counter()
        self.seconds[self._phase] += now - self._since
        self._phase, self._since = phase, now

    def take_over(self, earlier: Mapping[str, float]) -> None:
        """The times of the attempt's earlier trainings, which so far have counted as this one's start-up."""
        for phase in PHASES[1:]:
            self.seconds[phase] += earlier.get(phase, 0.0)
            self.seconds["start-up"] -= earlier.get(phase, 0.0)

    def read(self) -> dict[str, float]:
        """The seconds in each phase, up to now."""
        self.switch(self._phase)
        return dict(self.seconds)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        earlier = self._phase
        self.switch(name)
        try:
            yield
        finally:
            self.switch(earlier)

    def timing(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """The batches, with the wait for each counted as data time."""
        self.switch("data")
        for batch in batches:
            self.switch("compute")
            yield batch
            self.switch("data")
        self.switch("compute")

    def summary(self) -> str:
        seconds = self.read()
        total = sum(seconds.values()) or 1.0
        return ", ".join(f"{phase} {spent:.1f} s ({spent / total:.0%})" for phase, spent in seconds.items())


class ProgressReporter:
    def __init__(self, attempt: RankAttempt, is_first: bool, heartbeat: Heartbeat, stopwatch: Stopwatch) -> None:
        self._attempt, self._is_first = attempt, is_first
        self._heartbeat, self._stopwatch = heartbeat, stopwatch
        self._record = ProgressRecord(start_step=0, end_step=0, saved_step=0)
        self._has_begun, self._is_timing = False, True
        self._next_report = 0.0
        self._lock = threading.Lock()  # the checkpoint thread publishes too
        self._reporting: threading.Thread | None = None
        self._error: UserError | None = None

    def begin(self, step: int, total_steps: int | None, metrics: Mapping[str, float | None]) -> None:
        attempt, record = self._attempt, self._record
        record.start_step = record.end_step = attempt.steps_before + step
        record.saved_step = record.end_step if step else 0
        record.total_steps = None if total_steps is None else attempt.steps_before + total_steps
        record.metrics, record.step_time = dict(metrics), time.time()
        if attempt.steps_before and self._is_first and (earlier := read_progress(attempt.run, attempt.number)):
            record.start_step, record.saved_step = earlier.start_step, max(record.saved_step, earlier.saved_step)
            record.remarks = [*earlier.remarks, *record.remarks]
            self._stopwatch.take_over(earlier.seconds)
        self._has_begun = not attempt.is_repeating
        self.report()

    def remark(self, text: str) -> None:
        """Says something once, in the log and in `status`."""
        if text not in self._record.remarks:
            self._record.remarks = [*self._record.remarks, text]
            log.warning("%s", text)

    def set_metrics(self, latest: Mapping[str, float | None]) -> None:
        self._record.metrics = dict(latest)

    def tick(self, step: int | None = None) -> None:
        """A sign of life, and the number of finished steps. It writes at most once a second.

        That happens in a thread, since a file server that stalls one rank would stall them all.
        """
        if step is not None and (step := self._attempt.steps_before + step) != self._record.end_step:
            self._record.end_step, self._record.step_time = step, time.time()
        if time.perf_counter() < self._next_report:
            return
        if self._error:
            raise self._error
        self._read_clock()
        if not (self._reporting and self._reporting.is_alive()):
            self._reporting = threading.Thread(target=self._report_in_background, name="progress", daemon=True)
            self._reporting.start()

    def report(self) -> None:
        if self._reporting:
            self._reporting.join()
        self._read_clock()
        self._heartbeat.beat()
        self._publish()

    def stop_clock(self) -> None:
        """A long silence before the end was a hang, and must not count as time spent on steps."""
        if time.perf_counter() < self._next_report + REPORT_SECONDS:
            self._read_clock()
        self._is_timing = False

    def note_durable(self, step: int, is_recovery: bool) -> None:
        """Called by the checkpoint thread."""
        record = self._record
        record.only_for_recovery = is_recovery and (record.only_for_recovery or record.saved_step <= record.start_step)
        record.saved_step = self._attempt.steps_before + step
        self._publish()
        log.log(logging.DEBUG if is_recovery else logging.INFO, "Saved step %d.", step)

    def note_validated(self) -> None:
        self._record.has_validated = True

    def _read_clock(self) -> None:
        self._next_report = time.perf_counter() + REPORT_SECONDS
        if self._is_timing:
            self._record.seconds = self._stopwatch.read()

    def _report_in_background(self) -> None:
        try:
            self._heartbeat.beat()
            self._publish()
        except UserError as error:
            self._error = error

    def _publish(self) -> None:
        if self._is_first and self._has_begun:
            # The record is written again in a second, so a file server's hiccup is no reason to end the training.
            with self._lock, suppress(OSError):
                self._attempt.check_identity()
                self._record.time = time.time()
                write_progress(self._attempt.run, self._attempt.number, self._record)


class BeatOnLog(logging.Handler):
    """Takes a log message for a sign of life: that is how slow set-up keeps the watchdog quiet.

    After the start-up, a rank that is stuck may log its retries for ever. So then only the main thread's news counts,
    and none from within a step.
    """

    def __init__(self, heartbeat: Heartbeat) -> None:
        super().__init__()
        self._heartbeat, self._thread = heartbeat, threading.get_ident()
        self.has_begun = self.is_in_step = False

    def emit(self, record: logging.LogRecord) -> None:
        is_progress = record.levelno < logging.WARNING and threading.get_ident() == self._thread and not self.is_in_step
        if is_progress or not self.has_begun:
            self._heartbeat.beat()
