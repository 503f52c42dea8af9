"""What any training loop needs of its run: the vote, checkpoints, metrics and progress. Only rank 0 writes."""

import logging
import math
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from launcher.config.durations import to_seconds
from launcher.core import checkpoints
from launcher.core.attempt import RankAttempt
from launcher.core.checkpoint_writer import CheckpointWriter, Written
from launcher.core.identity import check_identity
from launcher.core.mapping import MappedCheckpoints
from launcher.core.metrics import MetricsWriter, finite_or_none
from launcher.core.progress import BeatOnLog, ProgressReporter
from launcher.core.recovery_clock import RecoveryClock
from launcher.core.stopwatch import Stopwatch
from launcher.core.vote import Vote
from launcher.core.world import World
from launcher.runs.events import read_events
from launcher.runs.heartbeat import Heartbeat

log = logging.getLogger(__name__)


class RankSession:
    """Every rank calls `load_checkpoint`, `begin`, then `vote`, `log` and `save` as it goes, `finish` and `close`."""

    def __init__(self, attempt: RankAttempt, world: World, beat_on_log: bool = True) -> None:
        self.run, self.attempt, self.signals, self.world = attempt.run, attempt.number, attempt.signals, world
        self.rank_attempt = attempt
        self.run.make_session_files()
        self.identity, self.config = attempt.identity, self.run.config()
        heartbeat = Heartbeat(self.run, to_seconds(self.config.recovery.hang_timeout))
        heartbeat.beat()
        self.stopwatch = Stopwatch(self._seconds_since_start() if world.is_first else 0.0)
        self.progress = ProgressReporter(attempt, world.is_first, heartbeat, self.stopwatch)
        self.beat_on_log = BeatOnLog(heartbeat)
        if beat_on_log:  # not in a script, whose logging.basicConfig() would then do nothing
            logging.getLogger().addHandler(self.beat_on_log)
        self.mapped = MappedCheckpoints()
        self._metrics: MetricsWriter | None = None
        self._writer: CheckpointWriter | None = None
        self._last_save = time.monotonic()
        self.on_update: Callable[[], None] = lambda: None
        self.timed_save_is_due = False  # on rank 0. Any other save that the ranks vote for is for recovery
        self.recovery_clock: RecoveryClock | None = None  # on rank 0, if it keeps recovery checkpoints

    def load_checkpoint(self) -> dict[str, Any] | None:
        """The newest whole one, or None for a run that has never saved. Let go of it before `begin`."""
        path, remarks = self.world.from_first(lambda: checkpoints.checkpoint_to_resume(self.run))
        for remark in remarks:
            self.progress.remark(remark)
        if path is None:
            return None
        state = self.mapped.load(path)
        log.info("Loaded %s.", path)
        return state

    def begin(self, step: int, total_steps: int | None, first_step_to_log: int) -> None:
        """Ends the start-up. `step` counts the finished steps."""
        self.signals.received()  # takes back the handlers that the start-up has replaced
        self.mapped.release()
        if self.world.is_first:
            check_identity(self.run, self.identity)
            self._metrics = MetricsWriter(self.run, self.attempt, first_step_to_log)
            keep, device = self.config.checkpoint.keep, self.world.device
            self._writer = CheckpointWriter(self.run, self.identity, keep, device, self._note_written)
        self._last_save = time.monotonic()
        self.beat_on_log.has_begun = True
        self.stopwatch.switch("compute")
        self.progress.begin(step, total_steps, self._metrics.latest if self._metrics else {})

    def vote(self) -> Vote:
        """This rank's own vote. Only rank 0's clock counts for checkpoint.every_minutes."""
        minutes = self.config.checkpoint.every_minutes
        save = minutes is not None and self.world.is_first and time.monotonic() - self._last_save >= 60 * minutes
        if save:
            self._last_save, self.timed_save_is_due = time.monotonic(), True
        save |= self.recovery_clock is not None and self.recovery_clock.is_due()
        return Vote(stop=bool(self.signals.received()), save=save)

    def finished_step(self, step: int) -> None:
        self.progress.tick(step)
        if self._writer:
            self._writer.raise_if_failed()
            if self.recovery_clock and not self._writer.has_room_for_recovery:
                self.recovery_clock = None
                self.progress.remark("The disk or quota had no room for a recovery checkpoint, so none is kept.")

    def log(self, step: int, values: Mapping[str, float], pictures: Mapping[str, Any]) -> None:
        self.log_lines({step: values})
        if self._metrics:
            for name, picture in pictures.items():
                self._metrics.write_picture(step, name, picture)

    def log_lines(self, lines: Mapping[int, Mapping[str, float]]) -> None:
        if self._metrics and lines:
            check_identity(self.run, self.identity)
            self._metrics.write(lines)
            self.progress.set_metrics(self._metrics.latest)

    def save(
        self, state: dict[str, Any], best_step: int | None = None, is_last: bool = False, is_recovery: bool = False
    ) -> None:
        """Saves rank 0's `state`, which must have the key `step`. See `CheckpointWriter.save`."""
        if self._writer:
            self._writer.save(state, best_step, is_last, is_recovery)
        if not is_recovery:
            self._last_save, self.timed_save_is_due = time.monotonic(), False

    def wait_for_save(self) -> None:
        """Call it before writing a checkpoint's parts: the last save ends by removing those that none refers to."""
        if self._writer:
            self._writer.wait()

    def before_update(self) -> None:
        """Call it before anything changes the `optimizers` of the state that was last saved."""
        self.on_update()
        if self._writer:
            self._writer.before_update()

    def finish(self, step: int, results: Mapping[str, float] | None) -> None:
        """Waits for the last save. `results` is None for a run that has only stopped."""
        if self._writer is None:
            return
        with self.stopwatch.phase("saving"):
            self._writer.wait()
        if results is not None:
            self.write_results(step, results)
        self.progress.report()
        outcome = "Stopped" if results is None else "Completed"
        log.info("%s at step %d. Time: %s.", outcome, step, self.stopwatch.summary())

    def latest_metrics(self) -> dict[str, float]:
        """The last logged value of each of the script's or job's own names. Empty except on rank 0."""
        latest = self._metrics.latest if self._metrics else {}
        return {name: math.nan if value is None else value for name, value in latest.items() if "speed/" not in name}

    def write_results(self, step: int, results: Mapping[str, float]) -> None:
        if self.world.is_first:
            check_identity(self.run, self.identity)
            self.run.write_results({"step": step, **finite_or_none(results)})

    def close(self) -> None:
        """After a crash too, a write in flight is worth finishing, and the last step worth reporting."""
        logging.getLogger().removeHandler(self.beat_on_log)
        if self._writer and self._metrics:
            with suppress(Exception):
                self.progress.stop_clock()
                self._writer.wait()
                self.progress.report()
            with suppress(OSError):  # a full disk has been reported already
                self._metrics.close()

    def _note_written(self, written: Written) -> None:
        self.progress.note_durable(written.step, written.is_recovery)
        if clock := self.recovery_clock:
            clock.note_write(written.seconds, written.processor_seconds)

    def _seconds_since_start(self) -> float:
        started, *_ = read_events(self.run.attempt_file(self.attempt))
        return max(0.0, time.time() - started.time)
