"""Marks each boundary between steps: every rank sends its note, and a saver keeps what else it would need."""

import time

import torch

from launcher.core.rank import RankSession
from launcher.job.loop.log import TrainingLog
from launcher.job.loop.state import LoopState
from launcher.job.loop.training import Training
from launcher.job.rescue.boundary import Boundary
from launcher.job.rescue.packing import Torn
from launcher.job.rescue.savers import Note, Savers
from launcher.job.rescue.volatile import VolatileState

MARKS_PER_SEARCH = 500  # of the job, for generators that it has made since
MARKS_PER_CHECK = 20
MAX_SECONDS = 0.005  # of a mark, unless that is also under
MAX_SHARE = 0.1  # of a step


class Marker:
    def __init__(self, session: RankSession, training: Training, log: TrainingLog, savers: Savers) -> None:
        self._world, self._training, self._log, self._savers = session.world, training, log, savers
        self._serial = 0
        self._volatile: VolatileState | None = None
        self._adaptations = 0
        self._costs: list[float] = []
        self._last_check = time.perf_counter()

    def mark(self, is_time_to_log: bool, is_regular: bool, ends_a_step: bool) -> tuple[Note, Boundary | None]:
        """Returns the note to send, and on a saver the boundary."""
        self.wait_for_device()
        start, training, world = time.perf_counter(), self._training, self._world
        self._serial += 1
        if (
            self._volatile is None
            or self._adaptations != training.stepper.adaptations
            or not self._serial % MARKS_PER_SEARCH
        ):
            self._volatile, self._adaptations = VolatileState(training), training.stepper.adaptations
        volatile, values = self._volatile, training.stepper.values
        packed, is_replicated = volatile.packed(world.is_first)
        unlogged = training.state.unlogged_sums, self._log.unlogged_values()  # neither is changed in place
        sums = values.read() if world.size > 1 else {}
        note = Note(self._serial, packed, is_replicated, sums, unlogged, self._log.gathers)
        boundary = None
        if self._savers.includes_this_rank:
            boundary = Boundary(
                note,
                values.copy(),
                volatile,
                LoopState(**vars(training.state)),
                training.job.progress,
                volatile.modes(),
                volatile.checksums.take(),
                self._log.settings() if is_time_to_log else None,
                is_regular,
                ends_a_step,
                torch.cuda.current_stream().record_event() if world.device.type == "cuda" else None,
            )
        self._check_cost(time.perf_counter() - start)
        return note, boundary

    def wait_for_device(self) -> None:
        """Under NCCL the host runs on past an all-reduce that may never end. A rank that is alone may run ahead."""
        if self._world.size > 1 and self._world.device.type == "cuda":
            torch.cuda.current_stream().synchronize()

    def _check_cost(self, seconds: float) -> None:
        """Goes by the quickest of some marks, since a busy machine delays any one of them."""
        self._costs.append(seconds)
        if len(self._costs) < MARKS_PER_CHECK:
            return
        cost, step_seconds = min(self._costs), (time.perf_counter() - self._last_check) / MARKS_PER_CHECK
        self._costs, self._last_check = [], time.perf_counter()
        if cost > max(MAX_SECONDS, MAX_SHARE * step_seconds):
            raise Torn(f"noting the state of the job and its callbacks takes {cost / step_seconds:.0%} of each step")
