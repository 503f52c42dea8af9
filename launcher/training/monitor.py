"""What an attempt tells the outside while it runs: signs of life, its progress, and where its time goes."""

import logging
import resource
import time
from collections.abc import Mapping
from typing import Any

import torch

REPORT_SECONDS = 1.0
PRINT_SECONDS = 15.0

log = logging.getLogger(__name__)


class Monitor:
    def __init__(self, session: Any, step: int, total_steps: int | None) -> None:
        self.run, self.attempt, self.config, self.world = session.run, session.attempt, session.config, session.world
        self.stopwatch, self.seconds = session.stopwatch, session.stopwatch.seconds
        self.state = {"total_steps": total_steps}
        self._next_print = 0.0
        self._window = (step, 0.0, 0.0)
        self._profiler: torch.profiler.profile | None = None

    def speed(self, step: int, counts: Mapping[str, float]) -> dict[str, float]:
        """Since the last call. `counts` are the job's own units over those steps."""
        self.stopwatch.read()
        start, data, compute = self._window
        self._window = (step, self.seconds["data"], self.seconds["compute"])
        waited = self.seconds["data"] - data
        steps, seconds = step - start, waited + self.seconds["compute"] - compute
        if self.world.device.type == "cuda":
            memory = torch.cuda.max_memory_allocated(self.world.device) / 2**20
        else:
            memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
        values = {f"speed/{name}_per_second": total / seconds for name, total in counts.items()}
        values.setdefault("speed/samples_per_second", steps * self.config.train.batch_size / seconds)
        values |= {
            "speed/step_seconds": seconds / steps,
            "speed/data_wait_seconds": waited / steps,
            "speed/peak_memory_mb": memory,
        }
        if total := self.state["total_steps"]:
            values["speed/eta_seconds"] = (total - step) * seconds / steps
        return values

    def print_line(self, step: int, values: Mapping[str, float]) -> None:
        """metrics.jsonl has every line; the log has one now and then."""
        if time.perf_counter() < self._next_print and step != self.state["total_steps"]:
            return
        self._next_print = time.perf_counter() + PRINT_SECONDS
        shown = {
            key: value
            for key, value in values.items()
            if key.endswith(("/loss", "_per_second")) or key.startswith("lr/")
        }
        total = f"/{self.state['total_steps']}" if self.state["total_steps"] else ""
        log.info("step %d%s  %s", step, total, "  ".join(f"{key} {value:.4g}" for key, value in shown.items()))

    def trace(self, next_step: int | None) -> None:
        """Starts and ends the profiler around log.trace_steps. None ends it."""
        first, last = self.config.log.trace_steps or (0, -1)
        wanted = self.world.is_first and next_step is not None and first <= next_step <= last
        if wanted and self._profiler is None:
            self._profiler = torch.profiler.profile(record_shapes=True)
            self._profiler.start()
        elif self._profiler and not wanted:
            profiler, self._profiler = self._profiler, None
            profiler.stop()
            path = self.run.path / f"trace-attempt-{self.attempt:04}.json"
            profiler.export_chrome_trace(str(path))
            log.info("Wrote the profiler's trace to %s.", path)
