"""When a recovery checkpoint is worth what it costs."""

import time

SHARE_OF_TIME = 0.01
SHARE_OF_DISK = 0.1  # of the time, for which a write may be in flight
SHARE_BEFORE_VALIDATION = 0.1
MIN_INTERVAL_SECONDS = 2.0
TRIFLE_SECONDS = 0.25


class RecoveryClock:
    """Goes by what the last save has cost, and before the first by the size of the state."""

    def __init__(self, state_bytes: int) -> None:
        self._pause = 0.05  # of the training
        self._write = self._processor = state_bytes / 5e8  # in the background
        self._last_save = time.monotonic()
        self._validation = 0.0

    @property
    def interval(self) -> float:
        return max((self._pause + self._processor) / SHARE_OF_TIME, self._write / SHARE_OF_DISK, MIN_INTERVAL_SECONDS)

    def is_due(self) -> bool:
        """True once: on a GPU, the save comes a step after its vote."""
        if time.monotonic() - self._last_save < self.interval:
            return False
        self._last_save = time.monotonic()
        return True

    def is_due_before_validation(self) -> bool:
        """That save is waited for. It is left out only where it is dear beside the work that it would protect."""
        at_stake = time.monotonic() - self._last_save + self._validation
        return self._pause + self._write <= max(TRIFLE_SECONDS, SHARE_BEFORE_VALIDATION * at_stake)

    def note_pause(self, seconds: float) -> None:
        self._pause, self._last_save = seconds, time.monotonic()

    def note_write(self, seconds: float, processor_seconds: float) -> None:
        self._write, self._processor = seconds, processor_seconds

    def note_validation(self, seconds: float) -> None:
        self._validation = seconds
