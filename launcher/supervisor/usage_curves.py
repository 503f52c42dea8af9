"""Gives TensorBoard the run's use of its nodes, as `usage/...`, with the seconds since its first start as the step."""

import logging
import threading
import time
from statistics import fmean

from launcher.runs.directory import Run
from launcher.runs.history import read_history
from launcher.runs.usage import Sample, merged, read_usage

MIN_SECONDS = 20.0  # between points: a fiftieth of the allocation's age, so a month has about 450

log = logging.getLogger(__name__)


class UsageCurves(threading.Thread):
    def __init__(self, run: Run) -> None:
        super().__init__(name="usage", daemon=True)
        self._run, self._identity = run, run.identity()
        self._start = time.time()
        self._written_until = max((samples[-1].time for samples in read_usage(run)), default=0.0)
        self.ended = threading.Event()

    def run(self) -> None:
        writer = None
        try:
            while not self.ended.wait(max(MIN_SECONDS, (time.time() - self._start) / 50)):
                new = [
                    [each for each in samples if each.time > self._written_until] for samples in read_usage(self._run)
                ]
                if (
                    nodes := [merged(samples) for samples in new if samples]
                ) and self._run.identity() == self._identity:
                    writer = writer or _Writer(self._run)
                    self._written_until = max(node.time for node in nodes)
                    writer.write(self._written_until, _curves(nodes))
        except Exception as error:  # curves are no reason to end a run
            log.warning("TensorBoard gets no more usage from this allocation: %s", error)


def _curves(nodes: list[Sample]) -> dict[str, float]:
    gpus = [gpu for node in nodes for gpu in node.gpus]
    loads = [100 * gpu.load for gpu in gpus if gpu.load is not None]
    memory = [gpu.memory_bytes / 1e9 for gpu in gpus if gpu.memory_bytes is not None]
    watts = [gpu.watts for gpu in gpus if gpu.watts is not None]
    return {
        "cpus_per_node": fmean(node.cpus for node in nodes),
        "peak_memory_gb": max(node.memory_bytes for node in nodes) / 1e9,
        **({"gpu_load_percent": fmean(loads), "lowest_gpu_load_percent": min(loads)} if loads else {}),
        **({"peak_gpu_memory_gb": max(memory)} if memory else {}),
        **({"watts_per_gpu": fmean(watts)} if watts else {}),
    }


class _Writer:
    """In a folder of its own, since a resume purges the later steps of the training's."""

    def __init__(self, run: Run) -> None:
        from tensorboard.summary.writer.event_file_writer import EventFileWriter  # slow to import

        self._file = EventFileWriter(str(run.path / "tensorboard" / "usage"))
        self._first_start = read_history(run).attempts[0].start_time

    def write(self, when: float, curves: dict[str, float]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.compat.proto.summary_pb2 import Summary

        summary = Summary(value=[Summary.Value(tag=f"usage/{name}", simple_value=y) for name, y in curves.items()])
        self._file.add_event(Event(wall_time=when, step=round(when - self._first_start), summary=summary))
        self._file.flush()
