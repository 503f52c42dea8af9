"""Where an attempt's time goes."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

Batch = TypeVar("Batch")

PHASES = ("start-up", "data", "compute", "validation", "saving")


class Stopwatch:
    def __init__(self, start_up_seconds: float = 0.0) -> None:
        self.seconds = dict.fromkeys(PHASES, 0.0) | {"start-up": start_up_seconds}
        self._phase, self._since = "start-up", time.perf_counter()

    def switch(self, phase: str) -> None:
        now = time.perf_counter()
        self.seconds[self._phase] += now - self._since
        self._phase, self._since = phase, now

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
