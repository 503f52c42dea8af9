"""One optimizer step: the gradients of its micro-batches, the ranks' vote, and the update."""

import logging
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor, nn

from launcher.core.lines import Tally, as_number
from launcher.core.rank import Rank
from launcher.core.registry import Scope
from launcher.core.torch_internals import copy_all
from launcher.core.vote import Vote
from launcher.core.world import World
from launcher.errors import Diverged
from launcher.job.data.feed import MicroBatch
from launcher.job.data.sampler import pieces, share
from launcher.job.job import DynamicBatchSize, Job, Output
from launcher.job.model.model import Model
from launcher.job.model.parameters import Place
from launcher.job.step.ddp import UNUSED_PARAMETERS_FIX, unused_names
from launcher.job.step.optimizers import Optimizers
from launcher.job.step.own import OwnStep, has_own_step
from launcher.job.step.parallel import UnevenShardsGuard
from launcher.job.step.precision import Scalers
from launcher.job.step.summed import SummedStep
from launcher.job.step.update import StepReport

log = logging.getLogger(__name__)


class Stepper:
    def __init__(self, rank: Rank, model: Model, optimizers: Optimizers) -> None:
        job, world = model.job, rank.world
        self._rank, self._model, self._optimizers = rank, model, optimizers
        self.counts = Counts(job, world)
        self._work: OwnStep | SummedStep
        if has_own_step(type(job)):
            self._work = OwnStep(rank, model, optimizers, rank.lines.means, lambda: self.follow_job("forward"))
        else:
            self._work = SummedStep(rank, model, optimizers, rank.lines.means)
        patience = rank.config.recovery.max_nonfinite_steps
        self._skipped = SkippedSteps(rank, self._work.scalers, min(patience, job.progress.total_steps or patience))
        self._statistics = RunningStatistics(job)
        self._guard = None if rank.has_same_ranks else _guard_for(rank)
        rank.register("scaler", self._work.scalers.state(), Scope.REPLICATED)

    def train(self, step: int, micro_batches: Iterable[MicroBatch]) -> Vote:
        """Trains on `step`, counted from 0. Returns what the ranks have agreed on: on a GPU, in the step before."""
        for parameter in self._model.parameters.all:
            parameter.grad = None
        self._statistics.remember()
        guard, self._guard = self._guard, None
        was_skipped, report = self._work.run(step, micro_batches, guard, self._after_forward)
        self._statistics.restore_if(was_skipped)
        vote = self._take(report)
        is_late = report is None or report.step <= step
        if is_late and self._rank.world.size == 1 and self._rank.signals.received():
            return vote._replace(stop=True)  # a rank that is alone need not wait for its own vote
        return vote

    def catch_up(self) -> Vote:
        """Waits for the latest step's report, if that is still on its way."""
        return self._take(self._work.catch_up())

    def follow_job(self, place: Place | None) -> None:
        """Adapts to the parameters that the job's code at `place` has made, frozen or unfrozen."""
        model = self._model
        if not model.parameters.have_changed(model.job.progress.step, place):
            return
        self._rank.before_update()
        model.follow_job()
        self._optimizers.follow_job()
        self._work.follow_job(has_gradients=place == "forward")
        model.hooks.parameters_changed()
        if place != "forward":
            self._statistics = RunningStatistics(model.job)
        self.remark_on_parameters()

    def remark_on_parameters(self) -> None:
        if remark := self._optimizers.remark():
            self._rank.progress.remark(remark)

    def close(self) -> None:
        self._work.close()

    def _after_forward(self, outputs: list[Output]) -> None:
        self.follow_job("forward")
        self.counts.add_step(outputs)
        if self._model.job.progress.step == 0 and isinstance(self._work, SummedStep):
            self._warn_of_unused_parameters()

    def _take(self, report: StepReport | None) -> Vote:
        if report is None:
            return Vote()
        self._skipped.note(report)
        return report.vote

    def _warn_of_unused_parameters(self) -> None:
        has_gradients = any(parameter.grad is not None for parameter in self._model.parameters.all)
        names = unused_names(self._model.job)
        if has_gradients and names and not self._rank.config.train.unused_parameters:
            log.warning("The loss did not depend on %s. %s", names, UNUSED_PARAMETERS_FIX)


def _guard_for(rank: Rank) -> UnevenShardsGuard | None:
    train, world = rank.config.train, rank.world
    if train.batch_size % world.size == 0 or train.compile:
        return None
    first, last = (share(train.batch_size, rank, world.size) for rank in (0, world.size - 1))
    return UnevenShardsGuard(
        world, len(pieces(first, train.micro_batch_size)) != len(pieces(last, train.micro_batch_size))
    )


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


class SkippedSteps:
    def __init__(self, rank: Rank, scalers: Scalers, limit: int) -> None:
        self._rank, self._scalers, self._limit = rank, scalers, limit
        self._in_a_row = 0

    def note(self, report: StepReport) -> None:
        if not report.is_finite and self._rank.world.is_first:
            values = self._rank.lines.values
            values["train/skipped_steps"] = values.get("train/skipped_steps", 0) + 1
        if report.is_finite or (report.loss_is_finite and self._scalers.can_shrink()):
            self._in_a_row = 0
            return
        self._in_a_row += 1
        own = {name for output in report.outputs for name, loss in output.losses.items() if not loss.isfinite()}
        terms = sorted(set().union(*self._rank.world.gather(own)))
        what = f"the loss {' and '.join(map(repr, terms))}" if terms else "the gradients' norm"
        hint = " If it is a mean over no labels, give their number as Output(weight=...)." if terms else ""
        log.warning("Step %d was skipped: %s is not finite.%s", report.step, what, hint)
        if self._in_a_row >= self._limit:
            raise Diverged(
                f"At step {report.step}, {what} has not been finite for {self._in_a_row} steps in a row. "
                "The weights were left alone. Check the data and the loss, or start again with a lower learning rate."
            )


class RunningStatistics:
    def __init__(self, job: nn.Module) -> None:
        self._layers = [module for module in job.modules() if getattr(module, "track_running_stats", False)]
        self._before: list[tuple[list[Tensor], Tensor]] = []

    def remember(self) -> None:
        buffers = [each for layer in self._layers for each in layer.buffers(False) if not nn.parameter.is_lazy(each)]
        by_type = [[each for each in buffers if each.dtype is dtype] for dtype in {each.dtype for each in buffers}]
        self._before = [(group, _flat(group)) for group in by_type]

    def restore_if(self, condition: Tensor | bool) -> None:
        """A condition on the device is never read by the host."""
        if condition is False:
            return
        for group, before in self._before:
            kept = before if condition is True else torch.where(condition, before, _flat(group))
            parts = kept.split([buffer.numel() for buffer in group])
            copy_all(group, [part.view_as(buffer) for part, buffer in zip(parts, group, strict=True)])


def _flat(buffers: list[Tensor]) -> Tensor:
    return torch.cat([buffer.reshape(-1) for buffer in buffers])
