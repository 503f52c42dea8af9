"""Timing in CPU seconds on one thread, and the "matmul" unit that makes figures comparable between machines."""

import math
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from rich import box
from rich.console import Console
from rich.table import Table

ROUNDS = 10
STUDENTS_T = 2.262  # for 95%, from that many rounds

Work = Callable[[], object]


def matmul() -> Work:
    """One 2048 x 2048 float32 product. Leaves torch on one thread, for the work that it is compared with too."""
    torch.set_num_threads(1)
    left, right = torch.randn(2, 2048, 2048)
    product = torch.empty_like(left)  # The unit is arithmetic alone, with no page faults.
    return lambda: torch.mm(left, right, out=product)


def _turn(work: Work, turn_seconds: float) -> float:
    start, calls = time.process_time(), 0
    while (seconds := time.process_time() - start) < turn_seconds:
        work()
        calls += 1
    return seconds / calls


def in_turns(works: Mapping[str, Work], turn_seconds: float) -> dict[str, list[float]]:
    """The CPU seconds of a call of each work in each round, after one round to warm up.

    A machine's speed drifts, but little within a round. A turn repeats its work until `turn_seconds` have passed.
    """
    rounds = [{name: _turn(work, turn_seconds) for name, work in works.items()} for _ in range(1 + ROUNDS)][1:]
    return {name: [seconds[name] for seconds in rounds] for name in works}


def ratio(values: Sequence[float], references: Sequence[float], digits: int) -> str:
    """The geometric mean of the rounds' ratios, with its 95% confidence interval."""
    logs = [math.log(value / reference) for value, reference in zip(values, references, strict=True)]
    mean, margin = statistics.fmean(logs), STUDENTS_T * statistics.stdev(logs) / math.sqrt(ROUNDS)
    middle, low, high = (f"{math.exp(log):.{digits}f}" for log in (mean, mean - margin, mean + margin))
    return f"{middle} ({low} to {high})"


def matmul_seconds() -> float:
    return statistics.median(in_turns({"matmul": matmul()}, turn_seconds=0.1)["matmul"])


def print_table(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints a Markdown table, ready for the docs."""
    table = Table(*columns, box=box.MARKDOWN)
    for row in rows:
        table.add_row(*map(str, row))
    Console(width=200, highlight=False, markup=False).print(title, table)
