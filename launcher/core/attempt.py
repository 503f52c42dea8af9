"""A rank's part in an attempt: joining it, and recording how it ended. It imports no torch."""

from __future__ import annotations

import logging
import os
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from launcher.core.failures import describe_failure
from launcher.core.placement import Placement
from launcher.core.signals import StopSignals
from launcher.errors import UserError
from launcher.runs import protocol
from launcher.runs.directory import Run
from launcher.runs.events import failed_event, record_event
from launcher.runs.protocol import Completed, RankEvent, Returned, Stopped
from launcher.slurm.allocation import SlurmAllocation
from launcher.slurm.environment import is_in_a_job
from launcher.slurm.status import status_of
from launcher.supervisor.attempts import OpenAttempt
from launcher.supervisor.claims import claim
from launcher.supervisor.loggers import Loggers
from launcher.supervisor.processes import identity
from launcher.supervisor.status import Status

if TYPE_CHECKING:
    from launcher.core.world import World

ALL_STEPS = range(1, sys.maxsize)

log = logging.getLogger(__name__)


class RankAttempt:
    """Below a supervisor, the attempt is open already. Otherwise rank 0 does the supervisor's bookkeeping."""

    def __init__(self, run: Run, signals: StopSignals, placement: Placement) -> None:
        self.run, self.signals, self.placement = run, signals, placement
        # That of the run which this process was started for. It can be deleted, and another made under its name.
        self.identity = os.environ.get(protocol.RUN_ID, run.identity()) or None
        self.number = int(os.environ.get(protocol.ATTEMPT, 0))
        self.is_supervised = self.number > 0
        self.has_failed = False
        self.steps = ALL_STEPS  # those of the run that are this training's: see trainings.py
        self.nodes: list[str] = []  # of all ranks, where they are known
        self.waits_for_its_gpu: Callable[[], bool] = bool
        self._start_time = time.time()
        self._own: OpenAttempt | None = None

    @property
    def steps_before(self) -> int:
        return self.steps.start - 1

    @property
    def is_repeating(self) -> bool:
        """Whether a later training has begun. This one then only comes to its end again, and records nothing."""
        return self.steps.stop != ALL_STEPS.stop

    def check_identity(self) -> None:
        if self.run.identity() != self.identity:
            raise UserError(
                f"{self.run.path} was deleted or replaced by another run while this one was live, so it ends here."
            )

    def open(self, world: World, even_if_completed: bool = False) -> bool:
        """Returns whether there is work to do."""
        self.check_identity()
        if not self.is_supervised:
            self.number = world.from_first(lambda: self._open_own(even_if_completed))
        return self.number > 0

    def end(self, world: World, completed: bool) -> None:
        """Records a clean end. The gather makes every rank wait for rank 0's save."""
        self.check_identity()
        signals = sorted(set().union(*world.gather(self.signals.received())))
        self.record(Completed(signals=signals) if completed else Stopped(signals=signals))
        self.signals.let_children_end()
        self._close_own()
        if not self.is_supervised:
            world.barrier()  # a rank that left before the requeue could make SLURM end the job

    def end_alone(self, completed: bool) -> None:
        """As `end`, for a process that is exiting and so waits for no other. A keeper needs no word of a stop."""
        if self.run.identity() == self.identity and (completed or self._own):
            self.record(Completed() if completed else Stopped())
            self._close_own()

    def fail(self, error: BaseException, step: int | None) -> None:
        self.has_failed = True
        if self.run.identity() != self.identity:
            return
        if self.number:
            failure = describe_failure(
                error, self.run, self.placement.rank, None if step is None else self.steps_before + step
            )
            self.record(failed_event(failure, sorted(self.signals.received())))
        self._close_own()

    def _close_own(self) -> None:
        own, self._own = self._own, None
        if own:
            self._loggers.close(own.close().action)

    def _open_own(self, even_if_completed: bool) -> int:
        allocation = SlurmAllocation() if is_in_a_job() else None
        submission = _claim_for_own_launcher(self.run, allocation.job_id if allocation else None, even_if_completed)
        if submission is None:
            log.info("%s has completed. There is nothing to do.", self.run.path)
            return 0
        self._own = OpenAttempt(
            self.run, submission, self.placement.size, allocation, supervised=False, start_time=self._start_time
        )
        self._loggers = Loggers(self.run, self._own.config.loggers)
        return self._own.number

    def record(self, event: RankEvent) -> None:
        record_event(self.run.rank_file(self.number, self.placement.rank), event)


def _claim_for_own_launcher(run: Run, job_id: str | None, even_if_completed: bool) -> int | None:
    """Claims a run for ranks that the user has started. Returns the submission, or None if the run has completed."""
    status = status_of(run)
    if status.state == "completed" and not even_if_completed:
        return None
    last = status.history.submissions[-1] if status.history.submissions else None
    if last and last.backend == "external" and job_id and last.job_id == job_id and not last.cancelled:
        attempts = status.history.attempts_of(last.number)
        if attempts and attempts[-1].action == "requeue":
            record_event(run.submission_file(last.number), Returned(**identity()._asdict()))
            return last.number
        if last.host != identity().host:  # the run looks live only because this very job is in the queue
            status = Status(run, status.history, "stopped")
    return claim(status, "external", job_id=job_id)
