"""Takes the means that a script's ranks have logged to rank 0, which writes them as lines of metrics."""

import time

from launcher.core.rank import RankSession
from launcher.core.script.means import Means, means_of

WRITE_SECONDS = 1.0  # lines that come faster are written together


class LineWriter:
    def __init__(self, means: Means, session: RankSession, step: int) -> None:
        self._means, self._session = means, session
        self._last_step, self._last_time = step, time.perf_counter()

    def is_due(self) -> bool:
        return self._means.has_lines and time.perf_counter() > self._last_time + WRITE_SECONDS

    def write(self, step: int) -> None:
        """Writes the finished lines of all ranks, and the time of a step since the last call. All ranks call it."""
        lines = means_of(self._session.world.gather_on_first(self._means.take_lines()))
        now = time.perf_counter()
        if lines and step > self._last_step:
            lines[max(lines)].setdefault("speed/step_seconds", (now - self._last_time) / (step - self._last_step))
        self._last_step, self._last_time = step, now
        self._session.log_lines(lines)

    def write_alone(self, step: int) -> None:
        """Writes all that this rank has logged. It is for after the loop, when the other ranks may be gone."""
        self._means.end_line(step)
        self._session.log_lines(means_of([self._means.take_lines()]))
        self._session.progress.report()
