"""What a run uses of its nodes over time. A node's file stays small, since its samples merge as they pile up."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from launcher.runs.directory import Run
from launcher.runs.files import publishing

MAX_SAMPLES = 256  # in a node's file. It is then cut to half of that


class Gpu(Struct, array_like=True, gc=False):
    """None stands for what the driver does not tell, such as the load of a MIG instance."""

    index: int  # among those that the run can see
    load: float | None  # the share of the time in which a kernel ran
    memory_bytes: int | None
    total_memory_bytes: int | None
    watts: float | None
    processes: int | None


class Sample(Struct, gc=False):
    """The `seconds` up to `time`, on one node: the peak of memory and processes, and the mean of the rest."""

    time: float
    seconds: float
    attempt: int
    node: str
    cpus: float
    memory_bytes: int
    gpus: list[Gpu]
    allocated_cpus: int
    allocated_memory_bytes: int | None  # None where nothing sets a limit, or it is the whole node's


class Waiting(Struct):
    """How often a rank was found waiting for the others."""

    attempt: int
    samples: int
    waiting: int


_SAMPLE = msgspec.json.Decoder(Sample)


def usage_folder(run: Run) -> Path:
    return run.events / "usage"


def read_usage(run: Run) -> list[list[Sample]]:
    """The samples of the run's first node, of its second and so on, oldest first. A requeue may change their `node`."""
    paths = sorted(usage_folder(run).glob("node-*.jsonl"))
    return [samples for path in paths if (samples := _read(path))]


def latest_attempt(usage: Sequence[Sequence[Sample]]) -> list[list[Sample]]:
    """Each node's samples of the last attempt that has any."""
    attempt = max((samples[-1].attempt for samples in usage), default=0)
    return [
        [each for each in samples if each.attempt == attempt] for samples in usage if samples[-1].attempt == attempt
    ]


def read_waiting(run: Run, attempt: int) -> dict[int, Waiting]:
    """By rank."""
    found = {}
    for path in usage_folder(run).glob("waits-*.json"):
        with suppress(OSError, ValueError, msgspec.DecodeError):  # it is written in place
            found[int(path.stem.removeprefix("waits-"))] = msgspec.json.decode(path.read_bytes(), type=Waiting)
    return {rank: each for rank, each in found.items() if each.attempt == attempt}


class UsageWriter:
    def __init__(self, run: Run, node_rank: int) -> None:
        self._path = usage_folder(run) / f"node-{node_rank:04}.jsonl"
        self._samples = _read(self._path)

    def add(self, sample: Sample) -> None:
        self._samples.append(sample)
        if len(self._samples) <= MAX_SAMPLES:
            with self._path.open("ab") as file:
                file.write(msgspec.json.encode(sample) + b"\n")
            return
        while len(self._samples) > MAX_SAMPLES // 2:
            # The shortest pair, and one of two attempts only if there is no other.
            costs = [
                (one.attempt != other.attempt, one.seconds + other.seconds) for one, other in pairwise(self._samples)
            ]
            at = costs.index(min(costs[:-1]))
            self._samples[at : at + 2] = [merged(self._samples[at : at + 2])]
        with publishing(self._path, durable=False) as file:
            file.write(msgspec.json.Encoder().encode_lines(self._samples))


def merged(samples: Sequence[Sample]) -> Sample:
    """One sample for the time of several."""
    gpus: dict[int, list[tuple[Gpu, float]]] = {}
    for sample in samples:
        for gpu in sample.gpus:
            gpus.setdefault(gpu.index, []).append((gpu, sample.seconds))
    return replace(
        samples[-1],
        seconds=round(sum(each.seconds for each in samples), 3),
        cpus=_mean((each.cpus, each.seconds) for each in samples) or 0.0,
        memory_bytes=max(each.memory_bytes for each in samples),
        gpus=[_merged_gpu(gpus[index]) for index in sorted(gpus)],
    )


def _merged_gpu(readings: list[tuple[Gpu, float]]) -> Gpu:
    return replace(
        readings[-1][0],
        load=_mean((gpu.load, seconds) for gpu, seconds in readings),
        watts=_mean((gpu.watts, seconds) for gpu, seconds in readings),
        memory_bytes=_peak(gpu.memory_bytes for gpu, _ in readings),
        processes=_peak(gpu.processes for gpu, _ in readings),
    )


def _mean(weighted: Iterable[tuple[float | None, float]]) -> float | None:
    known = [(value, weight) for value, weight in weighted if value is not None]
    total = sum(weight for _, weight in known)
    return round(sum(value * weight for value, weight in known) / total, 4) if total else None


def _peak(values: Iterable[int | None]) -> int | None:
    return max((value for value in values if value is not None), default=None)


def _read(path: Path) -> list[Sample]:
    samples = []
    with suppress(FileNotFoundError):
        for line in path.read_bytes().splitlines():
            try:
                samples.append(_SAMPLE.decode(line))
            except msgspec.DecodeError:  # half a line, from a writer that was killed
                continue
    return samples
