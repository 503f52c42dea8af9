"""Saves the last finished step when a rank raises, dies or hangs, or when a stop finds a step that will not end."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any

import torch

from launcher.core.checkpoint_writer import publish
from launcher.core.rank import RankSession
from launcher.core.signals import keepers_signals
from launcher.job.loop.log import TrainingLog
from launcher.job.loop.training import Training
from launcher.job.rescue.boundary import Boundary, checkpoint_at
from launcher.job.rescue.marker import Marker
from launcher.job.rescue.packing import Torn
from launcher.job.rescue.savers import Note, Savers
from launcher.runs.events import read_events
from launcher.runs.protocol import Aborting, CanRescue, RankEvent, Rescued, Rescuing

LOOK_SECONDS = 0.5
NOTE_SECONDS = 2.0  # for the notes of ranks that are slower
UPDATE_SECONDS = 5.0  # for this rank's own update to end
LONG_STEP_SECONDS = 5.0  # such a step and a save may outlast the scheduler's patience
STUCK_SECONDS = 1.5  # beyond twice the last step's time

log = logging.getLogger(__name__)


class Rescue:
    """The loop calls `mark` between steps. The session reports each update, which ends the boundary before it."""

    def __init__(
        self, session: RankSession, training: Training, lines: TrainingLog, state_dict: Callable[[], dict[str, Any]]
    ) -> None:
        self._session, self._attempt, self._state_dict = session, session.rank_attempt, state_dict
        self._boundary: Boundary | None = None
        self._step = self._saved_step = training.state.step  # the last finished, and the last that this has saved
        self._last_mark, self._step_seconds = time.monotonic(), 0.0
        self.is_stopping = False  # the loop is saving by itself
        self._updating, self._rescuing = threading.RLock(), threading.Lock()
        self._is_over, self._closed = False, threading.Event()
        self._why_not: str | None = None
        self._marker: Marker | None = None
        self._watcher: threading.Thread | None = None
        # A dead rank's shards are gone, and a schedule-free optimizer cannot be saved without moving the weights.
        has_modes = any(group.has_modes for group in training.optimizers.groups.values())
        if not session.config.recovery.survivors_save or training.model.mesh or has_modes:
            return
        self._savers = Savers(session)
        self._marker = Marker(session, training, lines, self._savers)
        if self._savers.includes_this_rank:
            session.on_update = self.end_boundary
            self._record(CanRescue(rank=session.world.rank))
            self._watcher = threading.Thread(target=self._watch, name="rescue", daemon=True)
            self._watcher.start()

    def mark(self, step: int, is_time_to_log: bool, is_regular: bool, ends_a_step: bool = True) -> None:
        now = time.monotonic()
        self._step_seconds = now - self._last_mark if ends_a_step else self._step_seconds
        self._step, self._last_mark = step, now
        if self._marker is None:
            return
        try:
            note, self._boundary = self._marker.mark(is_time_to_log, is_regular, ends_a_step)
            self._savers.send(note)
        except Exception as error:  # whatever is wrong with the job's state, a save will name it
            self._marker, self._boundary, self._why_not = None, None, _reason(error)
            self._session.progress.remark(f"Survivors will not save after a fault: {self._why_not}.")

    def end_boundary(self) -> None:
        """Call it before the weights, the optimizers or their schedules change for good."""
        if self._marker:
            self._marker.wait_for_device()
        with self._updating:
            self._boundary = None

    def after_error(self) -> None:
        if self._watcher:
            self._rescue(is_final=True)

    def close(self) -> None:
        self._closed.set()
        if self._watcher:
            self._watcher.join()
            self._savers.close()
        self._session.on_update = lambda: None

    def _watch(self) -> None:
        """The main thread may be blocked in a collective for ever. Files are read only while it is slow."""
        tried = None
        while not self._closed.wait(LOOK_SECONDS):
            if (still := time.monotonic() - self._last_mark) < LOOK_SECONDS:
                continue
            with suppress(OSError):
                if self._is_aborting():
                    _wait_for(lambda: self._boundary or self._why_not or self._is_over, UPDATE_SECONDS)
                    self._rescue(is_final=True)
                    self._updating.acquire()  # a step that ended now would be lost
                    return
                if self._step != tried and self._stop_may_come_too_late(still):
                    tried = self._step
                    self._rescue(is_final=False)

    def _stop_may_come_too_late(self, still: float) -> bool:
        is_long = self._session.world.is_first and self._step_seconds > LONG_STEP_SECONDS
        is_slow = is_long or still > 2 * min(self._step_seconds, LONG_STEP_SECONDS) + STUCK_SECONDS
        if self.is_stopping or self._boundary is None or not is_slow:
            return False
        return bool(self._session.signals.noted or keepers_signals())

    def _is_aborting(self) -> bool:
        events = read_events(self._session.run.attempt_file(self._attempt.number))
        return any(isinstance(event, Aborting) for event in events)

    def _rescue(self, is_final: bool) -> None:
        with self._rescuing:
            if self._is_over:
                return
            self._is_over, why_not = is_final, None
            step, rank = self._step, self._session.world.rank
            if step != self._saved_step and not self._session.run.checkpoint(step).exists():
                self._record(Rescuing(rank=rank))
                try:
                    step = self._saved_step = self._save()
                    log.info("Saved step %d, the last that was finished.", step)
                except Exception as error:
                    why_not = _reason(error)
                    log.info("Step %d could not be saved: %s.", step, why_not)
            self._record(Rescued(rank=rank, step=step, is_final=is_final, why_not=why_not))

    def _save(self) -> int:
        session, device = self._session, self._session.world.device
        with self._updating:
            if (boundary := self._boundary) is None:
                raise Torn(self._why_not or "the fault came within the next update")
            if boundary.on_device:
                boundary.on_device.synchronize()
            # The step's own stream may be waiting for an all-reduce that will never end.
            with torch.cuda.stream(torch.cuda.Stream(device)) if boundary.on_device else nullcontext():
                notes = self._notes_on(boundary)
                state = checkpoint_at(boundary, self._state_dict(), notes)
        publish(session.run, session.identity, state, is_recovery=not boundary.is_regular)
        return boundary.loop.step

    def _notes_on(self, boundary: Boundary) -> list[Note]:
        world, own = self._session.world, boundary.note._replace(sums=boundary.values.read())
        notes = {world.rank: own}

        def have_all() -> bool:
            for rank in set(range(world.size)) - notes.keys():
                if note := self._savers.received(rank, own.serial):
                    notes[rank] = note
            return len(notes) == world.size

        _wait_for(have_all, NOTE_SECONDS)
        return [notes.get(rank) or self._stand_in(rank, boundary, own) for rank in range(world.size)]

    def _stand_in(self, rank: int, boundary: Boundary, own: Note) -> Note:
        """For a rank that has died in its update. If it had no state of its own, only its last logged values go."""
        last = self._savers.received(rank, own.serial - 1)
        if not (last and last.is_dispensable and boundary.ends_a_step):
            raise Torn(f"rank {rank} has state of its own, and had not passed it on")
        return own._replace(sums=last.sums if last.gathers == own.gathers else {})

    def _record(self, event: RankEvent) -> None:
        with suppress(OSError):
            if self._session.run.identity() == self._session.identity:
                self._attempt.record(event)


def _wait_for(condition: Callable[[], object], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, Torn) else f"{type(error).__name__}: {error}"[:300]
