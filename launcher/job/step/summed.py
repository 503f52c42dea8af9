"""The usual step: one backward pass of the summed losses for each micro-batch, and then one update of all groups.

Gradients are corrected after the all-reduce, since a step's total weight is known only then.
"""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from launcher.config.schema import Train
from launcher.core.lines import Tally
from launcher.core.rank import Rank
from launcher.core.registry import Scope, State
from launcher.core.vote import Vote
from launcher.core.world import World
from launcher.errors import UserError
from launcher.job.data.feed import MicroBatch
from launcher.job.job import Output
from launcher.job.model.model import Model
from launcher.job.seeding import Use, mix, seed_all
from launcher.job.step.ddp import DataParallel
from launcher.job.step.optimizers import Optimizers
from launcher.job.step.outputs import Result
from launcher.job.step.parallel import AS_USUAL, FullySharded, OneRank, Parallel
from launcher.job.step.precision import WHOLE, Scalers, autocast
from launcher.job.step.update import GradientCheck, Gradients, StepReport, Updater, joined, vote_as_number
from launcher.job.world import runs_ahead


class SummedStep:
    def __init__(self, rank: Rank, model: Model, optimizers: Optimizers, values: Tally) -> None:
        job, train, world = model.job, rank.config.train, rank.world
        self._rank, self._mesh = rank, model.mesh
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
        if self._mesh:
            self._mesh.usage.end_step()
        after_forward(gradients.outputs)
        self._rank.before_update()
        return self._updater.update(step, gradients)

    def catch_up(self) -> StepReport | None:
        return self._updater.catch_up()

    def follow_job(self, has_gradients: bool) -> None:
        self._parallel.follow_job(has_gradients)

    def close(self) -> None:
        self._parallel.close()


class Accumulator:
    def __init__(self, parallel: Parallel, train: Train, world: World, scaler: Any, values: Tally) -> None:
        self._parallel, self._train, self._world, self._scaler, self._values = parallel, train, world, scaler, values
        self._autocast = autocast(train, world.device)
        self._is_undivided = world.size == 1 and (train.micro_batch_size or train.batch_size) >= train.batch_size
        self.weight_per_sample: float | None = None  # as the run's first batches have it
        self._zero = torch.zeros(1, device=world.device) if runs_ahead(world.device) else 0.0

    def state(self) -> State:
        return State(
            lambda: self.weight_per_sample, lambda value: setattr(self, "weight_per_sample", value), is_copy=True
        )

    def run(
        self,
        step: int,
        micro_batches: Iterable[MicroBatch],
        vote: Callable[[], Vote],
        guard: AbstractContextManager[Any] | None,
    ) -> Gradients:
        """`guard` goes around the forward passes."""
        outputs: list[Output] = []
        weight, loss_sum = 0.0, self._zero
        assumed_weight: float = self._train.batch_size
        for index, micro_batch in enumerate(micro_batches):
            if index == 0:
                self._parallel.start_step(micro_batch)
            seed_all(mix(self._train.seed, Use.FORWARD, step, micro_batch.samples.start), self._world.device)
            with self._parallel.accumulating(micro_batch):
                with self._autocast, guard or AS_USUAL:
                    result = self._parallel.forward(micro_batch)
                if index == 0:
                    assumed_weight = self._assume_weight(result, micro_batch)
                loss = self._weighted_loss(result, assumed_weight)
                weight += result.weight
                if result.loss is not None:
                    is_on_device = isinstance(loss_sum, Tensor)
                    loss_sum = loss_sum + (result.loss.detach().reshape(1) if is_on_device else result.loss.item())
                if micro_batch.is_last:
                    numbers = joined(vote_as_number(vote()), weight, loss_sum, self._world.device)
                    sums = self._parallel.last_backward(loss, numbers)
                else:
                    self._parallel.backward(loss)
            self._values.add(result.values, result.weight)
            outputs.append(Output(result.output.losses if result.weight else {}, counts=result.output.counts))
        return Gradients(sums, assumed_weight, outputs)

    def _assume_weight(self, first: Result, micro_batch: MicroBatch) -> float:
        """About the step's total, so that fp16 and gradient hooks meet gradients of their usual size."""
        if self._is_undivided:
            return first.weight or 1
        if self.weight_per_sample is None:
            parts = self._world.gather((first.weight, 0 if micro_batch.is_filler else len(micro_batch.samples)))
            self.weight_per_sample = sum(weight for weight, _ in parts) / sum(size for _, size in parts) or None
        return self._train.batch_size * (self.weight_per_sample or 1)

    def _weighted_loss(self, result: Result, total_weight: float) -> Tensor | None:
        if not result.weight:
            return None
        if result.loss is None or not result.loss.requires_grad:
            raise UserError("forward returned no loss that depends on the parameters. Put one in Output(losses=...).")
        factor = result.weight * self._world.size / total_weight  # the ranks' gradients are averaged
        loss = result.loss if factor == 1 else result.loss * factor
        return self._scaler.scale(loss) if self._scaler else loss
