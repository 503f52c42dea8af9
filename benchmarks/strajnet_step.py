"""The cost of a full-size STrajNet training step."""

import resource
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.measure import cpu_seconds, matmul_seconds, print_table
from jobs.occupancy_flow import OccupancyFlow
from jobs.occupancy_flow.raster.sample import make_sample
from jobs.occupancy_flow.simulate import simulate_scene


class OperationCounter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        self.count += 1
        return func(*args, **kwargs or {})


def step_cost() -> None:
    """Expanding the batch, forward, loss, backward and AdamW: batch 1, float32, one thread."""
    before = matmul_seconds()
    job = OccupancyFlow(OccupancyFlow.Params())
    batch = job.collate([make_sample(simulate_scene(0), job.config)])
    optimizer = torch.optim.AdamW(job.parameters(), 1e-4, fused=True)

    def step() -> None:
        sum(job(batch).losses.values()).backward()
        optimizer.step()
        optimizer.zero_grad()

    seconds = cpu_seconds(step, repeats=5)
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    matmul = (before + matmul_seconds()) / 2
    with OperationCounter() as operations:
        step()
    print_table(
        f"Full-size STrajNet step: {seconds:.1f} CPU seconds, where a matmul takes {matmul:.3f}",
        ["Cost", "Measured", "Target"],
        [
            ["Matmuls", f"{seconds / matmul:.1f}", 40],
            ["aten operations", f"{operations.count:,}", "8,000"],
            ["Peak memory of the process, GB", f"{gigabytes:.2f}", 2.2],
        ],
    )


if __name__ == "__main__":
    step_cost()
