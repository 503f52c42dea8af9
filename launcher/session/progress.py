"""What a rank tells its supervisor while it works: signs of life, and from rank 0 the progress record."""

import logging
import threading
import time
from collections.abc import Mapping
from contextlib import suppress

from launcher.runs.events import write_progress
from launcher.runs.heartbeat import Heartbeat
from launcher.runs.protocol import ProgressRecord
from launcher.session.attempt import RankAttempt
from launcher.session.identity import check_identity
from launcher.session.stopwatch import Stopwatch

REPORT_SECONDS = 1.0

log = logging.getLogger(__name__)


class ProgressReporter:
    def __init__(self, attempt: RankAttempt, is_first: bool, heartbeat: Heartbeat, stopwatch: Stopwatch) -> None:
        self._attempt, self._is_first = attempt, is_first
        self._heartbeat, self._stopwatch = heartbeat, stopwatch
        self._record = ProgressRecord(start_step=0, end_step=0, saved_step=0)
        self._has_begun = False
        self._next_report = 0.0
        self._lock = threading.Lock()  # the checkpoint thread publishes too

    def begin(self, step: int, total_steps: int | None, metrics: Mapping[str, float | None]) -> None:
        record = self._record
        record.start_step = record.end_step = record.saved_step = step
        record.total_steps, record.metrics = total_steps, dict(metrics)
        self._has_begun = True
        self.report()

    def remark(self, text: str) -> None:
        """Says something once, in the log and in `status`."""
        if text not in self._record.remarks:
            self._record.remarks = [*self._record.remarks, text]
            log.warning("%s", text)

    def set_metrics(self, latest: Mapping[str, float | None]) -> None:
        self._record.metrics = dict(latest)

    def tick(self, step: int | None = None) -> None:
        """A sign of life, and the number of finished steps. It writes at most once a second."""
        if step is not None:
            self._record.end_step = step
        if time.perf_counter() > self._next_report:
            self.report()

    def report(self) -> None:
        self._next_report = time.perf_counter() + REPORT_SECONDS
        self._record.seconds = self._stopwatch.read()
        self._heartbeat.beat()
        self._publish()

    def note_durable(self, step: int) -> None:
        """Called by the checkpoint thread."""
        self._record.saved_step = step
        self._publish()
        log.info("Saved step %d.", step)

    def _publish(self) -> None:
        if self._is_first and self._has_begun:
            # The record is written again in a second, so a file server's hiccup is no reason to end the training.
            with self._lock, suppress(OSError):
                check_identity(self._attempt.run, self._attempt.identity)
                self._record.time = time.time()
                write_progress(self._attempt.run, self._attempt.number, self._record)


class BeatOnLog(logging.Handler):
    """Takes a log message for a sign of life: that is how slow set-up keeps the watchdog quiet."""

    def __init__(self, heartbeat: Heartbeat) -> None:
        super().__init__()
        self._heartbeat = heartbeat

    def emit(self, record: logging.LogRecord) -> None:
        self._heartbeat.beat()
