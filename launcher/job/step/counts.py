"""Sums the job's own units, and sizes its dynamic batches by them."""

import torch
import torch.distributed as dist

from launcher.core.lines import Tally, as_number
from launcher.core.world import World
from launcher.job.dynamic_batch import DynamicBatchSize
from launcher.job.job import Job, Output


class Counts:
    def __init__(self, job: Job, world: World) -> None:
        self._world = world
        self.tally = Tally()
        self.controllers = [module for module in job.modules() if isinstance(module, DynamicBatchSize)]

    def add_step(self, outputs: list[Output]) -> None:
        for output in outputs:
            self.tally.add(output.counts, 1)
        for controller in self.controllers:
            controller.update(self._totals(controller.count, outputs))

    def _totals(self, name: str, outputs: list[Output]) -> dict[str, float]:
        """Without `name` if no rank has reported it, and then with the names that this one has."""
        own = [as_number(name, output.counts[name]) for output in outputs if name in output.counts]
        total, reports = sum(own), len(own)
        if self._world.size > 1:
            shared = torch.tensor([total, reports], dtype=torch.float64, device=self._world.device)
            dist.all_reduce(shared)
            total, reports = shared.tolist()
        return {name: total} if reports else {other: 0.0 for output in outputs for other in output.counts}
