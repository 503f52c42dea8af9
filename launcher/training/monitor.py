"""What an attempt tells the outside while it runs: signs of life, its progress, and where its time goes."""

import logging
import resource
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from launcher.config.durations import to_seconds
from launcher.config.schema import Config
from launcher.runs.directory import Run
from launcher.runs.files import read_records, write_json
from launcher.runs.heartbeat import Heartbeat
from launcher.training.world import World

REPORT_SECONDS = 1.0
PRINT_SECONDS = 15.0

log = logging.getLogger(__name__)


class Monitor(logging.Handler):
    """A logging handler, because a log message is a sign of life: that is how slow set-up keeps the watchdog quiet."""

    def __init__(self, run: Run, attempt: int, config: Config, world: World) -> None:
        super().__init__()
        self.run, self.attempt, self.config, self.world = run, attempt, config, world
        self.beat = Heartbeat(run, to_seconds(config.recovery.hang_timeout)).beat
        self.seconds = dict.fromkeys(("start-up", "data", "compute", "validation", "saving"), 0.0)
        self.state: dict[str, Any] = {"seconds": self.seconds}
        self._phase, self._since = "start-up", time.perf_counter()
        self._next_report = self._next_print = 0.0
        self._window = (0, 0.0, 0.0)  # the step and the two kinds of step time when speed was last measured
        self._profiler: torch.profiler.profile | None = None
        if world.is_first:
            self.seconds["start-up"] = max(0.0, time.time() - read_records(run.attempt_file(attempt))[0]["time"])
        self.beat()

    def emit(self, record: logging.LogRecord) -> None:
        self.beat()

    def begin(self, step: int, total_steps: int | None, **more: Any) -> None:
        self.state |= {"start_step": step, "end_step": step, "saved_step": step, "total_steps": total_steps, **more}
        self._window = (step, 0.0, 0.0)
        self.switch("compute")
        self.report()

    def switch(self, phase: str) -> None:
        now = time.perf_counter()
        self.seconds[self._phase] += now - self._since
        self._phase, self._since = phase, now

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self.switch(name)
        try:
            yield
        finally:
            self.switch("compute")

    def timing(self, batches: Iterator[Any]) -> Iterator[Any]:
        """The batches, with the wait for each counted as data time."""
        self.switch("data")
        for batch in batches:
            self.switch("compute")
            yield batch
            self.switch("data")

    def tick(self, step: int | None = None) -> None:
        if step is not None:
            self.state["end_step"] = step
        if time.perf_counter() > self._next_report:
            self.report()

    def report(self) -> None:
        self.switch(self._phase)
        self._next_report = self._since + REPORT_SECONDS
        self.beat()
        self._publish()

    def note_durable(self, step: int) -> None:
        """Called by the checkpoint thread."""
        self.state["saved_step"] = step
        self._publish()
        log.info("Saved step %d.", step)

    def _publish(self) -> None:
        if self.world.is_first and "start_step" in self.state:
            with self.lock:  # type: ignore[union-attr]
                write_json(
                    self.run.attempt_file(self.attempt, "progress.json"),
                    {**self.state, "time": time.time()},
                    durable=False,
                )

    def speed(self, step: int, counts: Mapping[str, float]) -> dict[str, float]:
        """Since the last call. `counts` are the job's own units over those steps."""
        self.switch(self._phase)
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

    def summary(self) -> str:
        total = sum(self.seconds.values()) or 1.0
        return ", ".join(f"{phase} {seconds:.1f} s ({seconds / total:.0%})" for phase, seconds in self.seconds.items())
