"""`--pack`: several supervisors as threads of one process, each with its share of the CPUs and GPUs.

Under SLURM their steps overlap, since it cannot give one GPU to several.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import TypeVar

from launcher.supervisor.decision import Decision
from launcher.supervisor.supervisor import Supervisor, noting_signals

WAKE_SECONDS = 0.1  # a signal may come to any thread, and its handler runs only when the main one wakes

Result = TypeVar("Result")


class Pack:
    """Only the main thread hears signals, so it passes them on to the supervisors."""

    def __init__(self) -> None:
        self.signals: list[int] = []
        self._supervisors: list[Supervisor] = []
        self._lock = threading.RLock()  # a handler may interrupt another

    def __call__(self, works: Sequence[Callable[[], Result]]) -> list[Result]:
        """Calls them all at once. An error in one is raised when the others have ended."""
        with noting_signals(self.note_signal), ThreadPoolExecutor(len(works)) as threads:
            futures = [threads.submit(work) for work in works]
            while wait(futures, WAKE_SECONDS).not_done:
                pass
        return [future.result() for future in futures]

    def note_signal(self, number: int) -> None:
        with self._lock:
            self.signals.append(number)
            for supervisor in self._supervisors:
                supervisor.note_signal(number)

    def supervise(self, supervisor: Supervisor) -> Decision:
        with self._passing_signals_to(supervisor):
            return supervisor()

    @contextmanager
    def _passing_signals_to(self, supervisor: Supervisor) -> Iterator[None]:
        with self._lock:
            self._supervisors.append(supervisor)
            for number in self.signals:
                supervisor.note_signal(number)
        try:
            yield
        finally:
            with self._lock:
                self._supervisors.remove(supervisor)
