"""One optimizer step: the gradients of its micro-batches, the ranks' vote, and the update."""

import logging
from collections.abc import Iterable

from launcher.core.rank import Rank
from launcher.core.registry import Scope
from launcher.core.vote import Vote
from launcher.job.data.feed import MicroBatch
from launcher.job.data.sampler import pieces, share
from launcher.job.job import Output
from launcher.job.model.model import Model
from launcher.job.model.parameters import Place
from launcher.job.step.collectives import UnevenShardsGuard
from launcher.job.step.counts import Counts
from launcher.job.step.ddp import UNUSED_PARAMETERS_FIX, unused_names
from launcher.job.step.optimizers import Optimizers
from launcher.job.step.own import OwnStep, has_own_step
from launcher.job.step.skipped import SkippedSteps
from launcher.job.step.statistics import RunningStatistics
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
        for remark in (self._optimizers.remark(), self._model.modes.remark()):
            if remark:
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
