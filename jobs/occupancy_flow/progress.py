"""Progress of slow work, through `logging`. In a run, each message also tells the watchdog that the rank is alive."""

import logging
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

logger = logging.getLogger(__name__)

T = TypeVar("T")
REPORT_SECONDS = 3.0


class Reporter:
    """Logs how far the work is whenever `tick` is called and the last message is a few seconds old."""

    def __init__(self, description: str, total: int) -> None:
        self.done = 0
        self._description, self._total, self._last = description, total, time.monotonic()

    def tick(self) -> None:
        if time.monotonic() - self._last >= REPORT_SECONDS:
            self._last = time.monotonic()
            logger.info("%s: %d of %d", self._description, self.done, self._total)


def reported(items: Iterable[T], total: int, description: str) -> Iterator[T]:
    reporter = Reporter(description, total)
    for item in items:
        yield item
        reporter.done += 1
        reporter.tick()
