"""Timing in CPU seconds on one thread, and the "matmul" unit that makes figures comparable between machines."""

import statistics
import time
from collections.abc import Callable, Iterable, Sequence

import torch
from rich import box
from rich.console import Console
from rich.table import Table


def cpu_seconds(work: Callable[[], object], repeats: int = 5) -> float:
    """The median CPU time of this process for `work()`, after one call to warm up."""
    work()
    times = []
    for _ in range(repeats):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return statistics.median(times)


def matmul_seconds() -> float:
    """One 2048 x 2048 float32 product on one thread. Leaves torch on one thread, for the work that is measured next."""
    torch.set_num_threads(1)
    left, right = torch.randn(2, 2048, 2048)
    return cpu_seconds(lambda: left @ right)


def print_table(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints a Markdown table, ready for the docs."""
    table = Table(*columns, box=box.MARKDOWN)
    for row in rows:
        table.add_row(*map(str, row))
    Console(width=200, highlight=False, markup=False).print(title, table)
