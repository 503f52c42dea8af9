"""The usual step: one backward pass of the summed losses for each micro-batch, and then one update of all groups."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from launcher.core.lines import Tally
from launcher.core.rank import Rank
from launcher.core.registry import Scope
from launcher.job.data.feed import MicroBatch
from launcher.job.job import Output
from launcher.job.model.model import Model
from launcher.job.step.checking import GradientCheck
from launcher.job.step.ddp import DataParallel
from launcher.job.step.fsdp import FullySharded
from launcher.job.step.gradients import Accumulator
from launcher.job.step.optimizers import Optimizers
from launcher.job.step.parallel import OneRank, Parallel
from launcher.job.step.scalers import WHOLE, Scalers
from launcher.job.step.update import StepReport, Updater


class SummedStep:
    def __init__(self, rank: Rank, model: Model, optimizers: Optimizers, values: Tally) -> None:
        job, train, world = model.job, rank.config.train, rank.world
        self._rank = rank
        self.scalers = Scalers([WHOLE], train, world.device)
        forward: Any = torch.compile(job) if train.compile else job
        self._parallel: Parallel = OneRank(forward)
        if model.mesh:
            self._parallel = FullySharded(job, forward, world)
        elif world.size > 1:
            self._parallel = DataParallel(job, forward, model.parameters, train, world)
        groups, scaler = list(optimizers.groups.values()), self.scalers.of(WHOLE)
        self._accumulator = Accumulator(self._parallel, train, world, scaler, values)
        check = GradientCheck(groups, train.clip_grad_norm, world.device, scaler, values, "grad_norm")
        self._updater = Updater(groups, check, world.device)
        rank.register("weight_per_sample", self._accumulator.state(), Scope.REPLICATED)

    def run(
        self,
        step: int,
        micro_batches: Iterable[MicroBatch],
        guard: AbstractContextManager[Any] | None,
        after_forward: Callable[[list[Output]], None],
    ) -> tuple[Tensor | bool, StepReport | None]:
        """Returns whether it was skipped, and a report: on a GPU, that of the step before."""
        gradients = self._accumulator.run(step, micro_batches, self._rank.vote, guard)
        after_forward(gradients.outputs)
        self._rank.before_update()
        return self._updater.update(step, gradients)

    def catch_up(self) -> StepReport | None:
        return self._updater.catch_up()

    def follow_job(self, has_gradients: bool) -> None:
        self._parallel.follow_job(has_gradients)

    def close(self) -> None:
        self._parallel.close()
