"""A run's use of its CPUs, memory and GPUs, as charts over time."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence

from launcher.report.curves import colour
from launcher.runs.files import Record
from launcher.runs.history import Attempt
from launcher.runs.usage import Sample

MOST_CURVES = 16  # of a chart
ALLOCATED = "allocated"

_GIB = 2**30
_UNITS = (("h", 3600), ("min", 60), ("s", 1))

Points = list[tuple[int, float, float]]  # attempt, seconds, value


def usage_charts(usage: Sequence[Sequence[Sample]], attempts: Sequence[Attempt]) -> list[Record]:
    """`usage` has the samples of each node. The time between attempts is left out, since it may be most of it."""
    origins, span = {}, 0.0
    for attempt in attempts:
        origins[attempt.number] = attempt.start_time - span
        span += max(0.0, attempt.end_time - attempt.start_time)
    charts: defaultdict[str, defaultdict[str, Points]] = defaultdict(lambda: defaultdict(list))
    for slot, samples in enumerate(usage):
        names = " / ".join(dict.fromkeys(sample.node for sample in samples))  # a requeue may bring another node
        for sample in (each for each in samples if each.attempt in origins):
            for chart, label, value in _readings(sample, f"node {slot} ({names})" if len(usage) > 1 else names):
                if value is not None and (label != ALLOCATED or slot == 0):
                    charts[chart][label].append((sample.attempt, sample.time - origins[sample.attempt], value))
    unit, seconds = next((each for each in _UNITS if span > 3 * each[1]), _UNITS[-1])
    return [
        {
            "name": name + (f", the lowest and highest {MOST_CURVES // 2}" if len(shown) < len(curves) else ""),
            "unit": unit,
            "curves": [_curve(index, label, curves[label], seconds) for index, label in enumerate(shown)],
        }
        for name, curves in charts.items()
        for shown in [_extremes(curves)]
    ]


def _readings(sample: Sample, node: str) -> Iterator[tuple[str, str, float | None]]:
    yield "CPUs in use", node, sample.cpus
    yield "CPUs in use", ALLOCATED, sample.allocated_cpus
    yield "Memory, GiB", node, sample.memory_bytes / _GIB
    yield "Memory, GiB", ALLOCATED, sample.allocated_memory_bytes and sample.allocated_memory_bytes / _GIB
    for gpu in sample.gpus:
        label = f"GPU {gpu.index} of {node}"
        yield "GPU load, %", label, gpu.load and 100 * gpu.load
        yield "GPU memory, GiB", label, gpu.memory_bytes and gpu.memory_bytes / _GIB
        yield "GPU power, W", label, gpu.watts
    yield "GPU load, %", ALLOCATED, 100 if any(gpu.load is not None for gpu in sample.gpus) else None
    totals = [gpu.total_memory_bytes / _GIB for gpu in sample.gpus if gpu.total_memory_bytes]
    yield "GPU memory, GiB", ALLOCATED, min(totals, default=None)


def _extremes(curves: dict[str, Points]) -> list[str]:
    """Of many nodes or GPUs, it is the idlest and the busiest that tell something."""
    means = {label: statistics.fmean(value for *_, value in curves[label]) for label in curves if label != ALLOCATED}
    left_out = set(sorted(means, key=means.__getitem__)[MOST_CURVES // 2 : -MOST_CURVES // 2])
    return sorted((label for label in curves if label not in left_out), key=lambda label: label == ALLOCATED)


def _curve(index: int, label: str, points: Points, unit_seconds: int) -> Record:
    times: list[float] = []
    values: list[float | None] = []
    for (before, *_), (attempt, seconds, value) in zip([points[0], *points], points, strict=False):
        if before != attempt:  # no line joins two attempts
            times.append(times[-1])
            values.append(None)
        times.append(round(seconds / unit_seconds, 3))
        values.append(float(f"{value:.4g}"))
    owner = {"label": label, "colour": "var(--faint)" if label == ALLOCATED else colour(index)}
    return {"run": index, "owner": owner, "is_limit": label == ALLOCATED, "steps": times, "values": values}
