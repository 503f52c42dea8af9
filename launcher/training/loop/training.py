"""Builds all that a rank needs in order to train, as at the start or as in the newest whole checkpoint."""

from contextlib import ExitStack
from typing import Any

from launcher.session.rank import RankSession
from launcher.training.data.feed import Feed
from launcher.training.data.fingerprint import Description, compare_data, describe_data
from launcher.training.data.sampler import size_of
from launcher.training.job import Progress
from launcher.training.loop.state import LoopState
from launcher.training.model.building import set_step
from launcher.training.model.model import Model
from launcher.training.step.optimizers import Optimizers
from launcher.training.step.stepper import Stepper
from launcher.training.validation.validator import Validator


class Training:
    def __init__(self, session: RankSession, saved: dict[str, Any] | None, cleanup: ExitStack) -> None:
        config, world = session.config, session.world
        self.model = model = Model(session)
        self.job = job = model.job
        with world.first_goes_first():
            self.validator = Validator(job, session)
            dataset = job.train_data()
            config.train.check_sizes(size_of(dataset, "train_data()"), world.size)
        model.start(cleanup, is_new=saved is None)
        self.data: Description = describe_data(job, dataset, config.train.workers) if world.is_first else {}
        self.feed = Feed(job, dataset, config.train, world, model.hooks.has_users_code)
        cleanup.callback(self.feed.close)
        self.state = LoopState(**saved["loop"]) if saved else LoopState()
        job.progress = Progress(total_steps=self.feed.total_steps, steps_per_epoch=self.feed.steps_per_epoch)
        if saved:
            if world.is_first and (remark := compare_data(self.data, saved["data"])):
                session.progress.remark(remark)
            model.restore(saved, lambda: dataset, self.feed.settings)
        self.optimizers = Optimizers(job, config, session.run.code(), saved and saved.get("group_members"))
        self.has_new_shards = not saved or saved.get("world_size") != world.size
        self.stepper = Stepper(session, model, self.optimizers, self.has_new_shards)
        cleanup.callback(self.stepper.close)
        if saved:
            self._restore_updates(saved)
        self.optimizers.start()
        set_step(job, self.state.step)

    def _restore_updates(self, saved: dict[str, Any]) -> None:
        self.optimizers.load_state_dict(saved["optimizers"])
        if self.stepper.scaler and saved["scaler"]:
            self.stepper.scaler.load_state_dict(saved["scaler"])
        total_steps = self.feed.total_steps
        if total_steps != Progress(*saved["progress"]).total_steps:  # the user has asked for another length
            self.state.ended_early = False
            self.state.validation_due |= total_steps is not None and self.state.step >= total_steps
