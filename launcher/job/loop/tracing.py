"""Runs torch's profiler on rank 0 for the steps in log.trace_steps."""

import logging

import torch

from launcher.core.rank import Rank

log = logging.getLogger(__name__)


class Tracer:
    def __init__(self, rank: Rank) -> None:
        first, last = rank.config.log.trace_steps or (0, -1)
        self._steps = range(first, last + 1) if rank.world.is_first else range(0)
        self._path = rank.run.path / f"trace-attempt-{rank.attempt.number:04}.json"
        self._profiler: torch.profiler.profile | None = None

    def before_step(self, step: int) -> None:
        """`step` is counted from 1."""
        if step not in self._steps:
            self.close()
        elif self._profiler is None:
            self._profiler = torch.profiler.profile(record_shapes=True)
            self._profiler.start()

    def close(self) -> None:
        if self._profiler is None:
            return
        profiler, self._profiler = self._profiler, None
        profiler.stop()
        profiler.export_chrome_trace(str(self._path))
        log.info("Wrote the profiler's trace to %s.", self._path)
