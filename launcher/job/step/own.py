"""A job's own step: `training_step` updates one group after another, each from a loss of its own."""

import math
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from launcher.config.schema import Config
from launcher.core.lines import Tally
from launcher.core.rank import Rank
from launcher.errors import UserError, suggestion
from launcher.job.data.feed import MicroBatch
from launcher.job.job import Job, Output, has_hook
from launcher.job.model.model import Model
from launcher.job.seeding import Use, mix, seed_all
from launcher.job.step.optimizers import Optimizers
from launcher.job.step.outputs import read_output, read_weight
from launcher.job.step.precision import Scalers, autocast
from launcher.job.step.update import GradientCheck, StepReport, vote_as_number, vote_in
from launcher.job.world import copy_from_first


def has_own_step(job: type[Job]) -> bool:
    return has_hook(job, "training_step", 2)


def check_own_step(config: Config) -> None:
    train = config.train
    if train.parallel == "fsdp":
        raise UserError("train.parallel: a job with training_step cannot be sharded. Use ddp.")
    if (train.micro_batch_size or math.inf) < math.ceil(train.batch_size / config.resources.ranks):
        raise UserError(
            "train.micro_batch_size: training_step cannot accumulate, as each of its losses must see the update "
            "before it. Unset this key, and use more ranks or a smaller train.batch_size."
        )


class OwnStep:
    """DDP allows one backward pass for each forward pass, so each update has an all-reduce of its own instead."""

    def __init__(
        self,
        rank: Rank,
        model: Model,
        optimizers: Optimizers,
        values: Tally,
        find_changes: Callable[[], None],
    ) -> None:
        """`find_changes` takes up the parameters that the step has made so far."""
        self._find_changes = find_changes
        self._rank, self._job, self._groups, self._values = rank, model.job, optimizers.groups, values
        self._train, self._world = train, world = rank.config.train, rank.world
        self.scalers = Scalers(self._groups, train, world.device)
        self._checks = {
            name: GradientCheck(
                [group], train.clip_grad_norm, world.device, self.scalers.of(name), values, f"grad_norm/{name}"
            )
            for name, group in self._groups.items()
        }
        if train.compile:
            for module in self._job.children():
                module.compile()
        self.follow_job(has_gradients=False)

    def run(
        self,
        step: int,
        micro_batches: Iterable[MicroBatch],
        guard: AbstractContextManager[Any] | None,
        after_forward: Callable[[list[Output]], None],
    ) -> tuple[bool, StepReport]:
        """Returns whether an update was skipped, and the step's report."""
        self._batch, *others = micro_batches
        if others:
            raise UserError("train.micro_batch_size: training_step cannot accumulate. Unset this key.")
        self._step, self._is_finite, self._loss_is_finite = step, True, True
        copy_from_first(self._world, self._job.buffers())  # as DDP does
        seed_all(mix(self._train.seed, Use.FORWARD, step, self._batch.samples.start), self._world.device)
        with autocast(self._train, self._world.device), guard or nullcontext():
            output = self._job.training_step(  # type: ignore[operator]
                self._batch.batch, self
            )
        result = read_output(Output() if output is None else output, len(self._batch.samples), self._batch.is_filler)
        self._values.add(result.values, result.weight)
        after_forward([result.output])
        if self._may_differ:
            self.follow_job(has_gradients=False)
        self._rank.before_update()
        for group in self._groups.values():
            group.end_step(step)
        vote = vote_in(self._sum_over_ranks([vote_as_number(self._rank.vote())]).item())
        return not self._is_finite, StepReport(step + 1, vote, self._is_finite, self._loss_is_finite, [result.output])

    def optimize(
        self, group: str, loss: Tensor, weight: Tensor | float | None = None, retain_graph: bool = False
    ) -> None:
        if group not in self._groups:
            raise UserError(f"step.optimize: there is no group {group!r}. {suggestion(group, self._groups)}")
        own_weight = 0 if self._batch.is_filler else read_weight("The weight", weight, len(self._batch.samples))
        self._find_changes()
        parameters = [parameter for parameter in self._groups[group].parameters if parameter.requires_grad]
        with torch.autocast(self._world.device.type, enabled=False):
            total_weight, total_loss = self._agree_on(group, own_weight, loss.item() if own_weight else 0)
            if not total_weight:
                return
            for parameter in parameters:
                parameter.grad = None
            if own_weight:
                self._backward(group, loss * (own_weight / total_weight), parameters, retain_graph)
            self._sum_gradients(parameters)
            self._rank.before_update()
            is_finite = self._checks[group].prepare(total_weight, total_weight, total_loss)
            if is_finite:
                self._groups[group].update(self._step)
        torch.clear_autocast_cache()  # it holds casts of the weights from before the update
        self._is_finite &= is_finite
        self._loss_is_finite &= math.isfinite(total_loss)

    def catch_up(self) -> None:
        return None

    def follow_job(self, has_gradients: bool) -> None:
        self._may_differ = has_gradients  # between ranks, until the step's end: a backward pass may need the values
        if not has_gradients:
            parameters = (each for each in self._job.parameters() if not nn.parameter.is_lazy(each))
            copy_from_first(self._world, (each.detach() for each in parameters))

    def close(self) -> None:
        pass

    def _agree_on(self, group: str, weight: float, loss: float) -> list[float]:
        """The sums of the ranks' weights and losses, once it is certain that all are updating this group."""
        index = list(self._groups).index(group)
        chosen = [float(each == index) for each in range(len(self._groups))]
        sums = self._sum_over_ranks([weight, loss, *chosen]).tolist()
        if sums[2 + index] != self._world.size:
            raise UserError(
                f"Only some ranks called step.optimize({group!r}) at this point of step {self._step + 1}. "
                "Decide from self.progress, and not from the batch or a loss."
            )
        return sums[:2]

    def _backward(self, group: str, loss: Tensor, parameters: list[nn.Parameter], retain_graph: bool) -> None:
        scaler = self.scalers.of(group)
        if parameters and loss.requires_grad:
            (scaler.scale(loss) if scaler else loss).backward(inputs=parameters, retain_graph=retain_graph)
        if all(parameter.grad is None for parameter in parameters):
            raise UserError(f"step.optimize: this loss depends on no trainable parameter of {group!r}. Detach less.")

    def _sum_gradients(self, parameters: list[nn.Parameter]) -> None:
        """One all-reduce for each dtype. A parameter that no rank has used keeps having no gradient."""
        if self._world.size == 1:
            return
        users = self._sum_over_ranks([parameter.grad is not None for parameter in parameters]).tolist()
        used = [parameter for parameter, count in zip(parameters, users, strict=True) if count]
        for dtype in dict.fromkeys(parameter.dtype for parameter in used):
            members = [parameter for parameter in used if parameter.dtype is dtype]
            gradients = [torch.zeros_like(each) if each.grad is None else each.grad.to_dense() for each in members]
            flat = torch.cat([gradient.reshape(-1) for gradient in gradients])
            dist.all_reduce(flat)
            for parameter, part in zip(members, flat.split([each.numel() for each in members]), strict=True):
                parameter.grad = torch.empty_like(parameter).copy_(part.view_as(parameter))  # in its own layout

    def _sum_over_ranks(self, numbers: list[Any]) -> Tensor:
        sums = torch.tensor(numbers, dtype=torch.float32, device=self._world.device)
        if self._world.size > 1:
            dist.all_reduce(sums)
        return sums
