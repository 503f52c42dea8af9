"""Builds all that a rank needs in order to train, as at the start or as in the newest whole checkpoint."""

from contextlib import ExitStack
from typing import Any

from torch.utils.data import IterableDataset

from launcher.core.rank import RankSession
from launcher.job.data.feed import Feed
from launcher.job.data.fingerprint import compare_data
from launcher.job.data.indexed import IndexedFeed
from launcher.job.data.stream import StreamFeed
from launcher.job.job import Progress
from launcher.job.loop.state import LoopState
from launcher.job.model.model import Model
from launcher.job.step.optimizers import Optimizers
from launcher.job.step.stepper import Stepper
from launcher.job.validation.validator import Validator


class Training:
    def __init__(self, session: RankSession, saved: dict[str, Any] | None, cleanup: ExitStack) -> None:
        config, world = session.config, session.world
        self.model = model = Model(session)
        self.job = job = model.job
        with world.first_goes_first():
            self.validator = Validator(job, session)
            dataset = job.train_data()
        model.start({"train_data()": dataset, **self.validator.datasets_by_source()}, cleanup, is_new=saved is None)
        self.feed: Feed
        if isinstance(dataset, IterableDataset):
            self.feed = StreamFeed(job, dataset, session)
        else:
            self.feed = IndexedFeed(job, dataset, config.train, world, model.settings, model.hooks.has_users_code)
        cleanup.callback(self.feed.close)
        self.data = world.from_first(self.feed.describe)
        self.state = LoopState(**saved["loop"]) if saved else LoopState()
        job.progress = self.feed.progress(0)
        if saved:
            if world.is_first and (remark := compare_data(self.data, saved["data"])):
                session.progress.remark(remark)
            model.restore(saved, lambda: dataset)
            self.feed.load_state_dict(saved.get("feed", {}))
        elif session.identity is None and isinstance(self.feed, IndexedFeed):
            self.feed.load_state_dict({})  # the first release has queued it, so it keeps that release's order
        self.optimizers = Optimizers(job, config, session.run.code(), saved and saved.get("group_members"))
        self.has_new_shards = not saved or saved.get("world_size") != world.size
        self.stepper = Stepper(session, model, self.optimizers, self.has_new_shards)
        cleanup.callback(self.stepper.close)
        if saved:
            self._restore_updates(saved)
        self.optimizers.start()
        job.progress = self.feed.progress(self.state.step)

    def _restore_updates(self, saved: dict[str, Any]) -> None:
        self.optimizers.restore(saved)
        self.stepper.load_state_dict(saved)
        total_steps = self.feed.total_steps
        if total_steps != Progress(*saved["progress"]).total_steps:  # the user has asked for another length
            self.state.ended_early = False
            self.state.validation_due |= total_steps is not None and self.state.step >= total_steps
