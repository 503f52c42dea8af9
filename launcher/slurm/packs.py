"""The one job that a pack's runs share.

Its requeue is held back until all have saved.
"""

import threading

from launcher.runs.protocol import TIME_LIMIT_WARNING
from launcher.slurm.allocation import SlurmAllocation
from launcher.supervisor.packing import Pack

POLL_SECONDS = 0.1


class PackAllocation(SlurmAllocation):
    """A requeue ends all of the job's runs, so it waits until each has saved."""

    def __init__(self, pack: Pack, runs: int) -> None:
        super().__init__()
        self._pack, self._busy_runs, self._is_requeued = pack, runs, False
        self._change = threading.Condition()

    def leave(self) -> None:
        """One of the runs has no more use for the job."""
        with self._change:
            self._busy_runs -= 1

    def can_spare(self, node: str) -> bool:
        return False  # one run's faults are no reason to stop the others

    def requeue(self) -> None:
        if not self._is_ending():
            self._pack.note_signal(TIME_LIMIT_WARNING)  # a run that was between attempts has missed SLURM's own
        with self._change:
            self._busy_runs -= 1
            try:
                while self._busy_runs and not (self._is_requeued or self._is_ending()):
                    self._change.wait(POLL_SECONDS)
                if not self._is_requeued:
                    super().requeue()
                    self._is_requeued = True
            finally:
                self._busy_runs += 1

    def _is_ending(self) -> bool:
        """SLURM's KILL may then come before the others are done."""
        return any(number != TIME_LIMIT_WARNING for number in self._pack.signals)
