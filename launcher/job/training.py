"""Builds all that a rank needs in order to train, and registers it: as at the start, or as in the newest checkpoint."""

import time
from contextlib import ExitStack
from dataclasses import dataclass, field

from torch.utils.data import IterableDataset

from launcher.core.rank import Rank
from launcher.core.registry import Scope, State
from launcher.job.data.feed import Feed
from launcher.job.data.fingerprint import compare_data, describe_files, describe_making
from launcher.job.data.indexed import IndexedFeed
from launcher.job.data.stream import StreamFeed
from launcher.job.job import Progress
from launcher.job.model.model import Model
from launcher.job.step.optimizers import Optimizers
from launcher.job.step.stepper import Stepper
from launcher.job.validation.validator import Validator
from launcher.job.weights.frozen import BaseWriter


@dataclass
class LoopState:
    """Checkpoints hold these fields by name. Sample order and random numbers follow from the step."""

    validation_due: bool = False
    ended_early: bool = False
    results: dict[str, float] = field(default_factory=dict)  # of the last validation


class Training:
    def __init__(self, rank: Rank, cleanup: ExitStack) -> None:
        config, world, saved = rank.config, rank.world, rank.load()
        start_ns = time.time_ns()
        self.model = model = Model(rank)
        self.job = job = model.job
        with world.first_goes_first():
            self.validator = Validator(job, rank, model.settings)
            dataset = job.train_data()
        model.start({"train_data()": dataset, **self.validator.datasets_by_source()}, cleanup, is_new=not saved)
        self.feed: Feed
        if isinstance(dataset, IterableDataset):
            self.feed = StreamFeed(job, dataset, rank, model.settings)
        else:
            self.feed = IndexedFeed(job, dataset, config.train, world, model.settings, model.hooks.has_users_code)
        cleanup.callback(self.feed.close)
        data = world.from_first(lambda: self.feed.describe() | describe_files(job, saved.get("data"), start_ns))
        data |= describe_making(config.params, rank.run.code())
        self.state = state = LoopState(**saved.get("loop", {}))
        job.progress = self.feed.progress(0)
        if saved:
            compare_data(data, saved["data"], config.train.accept_changed_data)
        model.rebuild(lambda: dataset)
        model.register_and_restore()
        feed = State(self.feed.state_dict, self.feed.load_state_dict, is_copy=isinstance(self.feed, IndexedFeed))
        rank.register("feed", feed, Scope.PER_RANK if self.feed.differs_by_rank else Scope.REPLICATED)
        rank.restore()

        self.optimizers = Optimizers(job, config, rank.run.code(), saved.get("group_members"))
        self.stepper = Stepper(rank, model, self.optimizers)
        cleanup.callback(self.stepper.close)
        rank.register("optimizers", self.optimizers.state(rank), Scope.REPLICATED)
        rank.register("group_members", model.parameters.following(self.optimizers.members), Scope.REPLICATED)
        rank.register("loop", State(vars(state).copy, is_copy=True), Scope.REPLICATED)
        rank.register("progress", State(lambda: [*job.progress], is_copy=True), Scope.REPLICATED)
        rank.register("evaluated", State(self.optimizers.weights_for_evaluation, places_tensors=True), Scope.RUN)
        for key, value in {"data": data, "config": rank.run.config_values(), "world_size": world.size}.items():
            rank.register(key, State(lambda value=value: value), Scope.RUN)  # type: ignore[misc]
        rank.restore()
        if not (config.checkpoint.whole or model.mesh):
            rank.checkpointer.without_base = BaseWriter(rank.run, job).without_base

        total_steps = self.feed.total_steps
        if saved and total_steps != Progress(*saved["progress"]).total_steps:  # the user has asked for another length
            state.ended_early = False
            state.validation_due |= total_steps is not None and rank.step >= total_steps
        self.optimizers.start()
        job.progress = self.feed.progress(rank.step)
