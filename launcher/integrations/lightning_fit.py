"""Saves and resumes Lightning's fit loop. All that reaches into Lightning's private parts is here."""

import math
import sys
from contextlib import ExitStack
from typing import Any

from launcher.core.ddp_buckets import DdpBuckets
from launcher.core.lines import as_number
from launcher.core.random_state import generators_of, random_state, set_random_state
from launcher.core.registry import Scope, State, is_stateful
from launcher.core.script import ScriptRank
from launcher.errors import UserError
from launcher.integrations.wrapping import call_after

# A resume does not read these, and they may hold any object.
_SETTINGS = ("hyper_parameters", "hparams_type", "datamodule_hyper_parameters", "datamodule_hparams_type")


class Fit:
    """One call of `Trainer.fit` as a rank of a run."""

    def __init__(self, rank: ScriptRank, trainer: Any) -> None:
        if not trainer.strategy.lightning_restore_optimizer:
            raise UserError(
                f"LauncherCallback cannot save the sharded state of {type(trainer.strategy).__name__}. "
                "Drop it, and let Lightning's ModelCheckpoint and `ckpt_path` resume the run."
            )
        self.rank, self.trainer = rank, trainer
        self._seen_metrics: dict[str, Any] = {}
        self._own: dict[str, Any] | None = None  # this rank's part of the checkpoint
        self._first_step, self._is_between_epochs = 0, False
        self._patches = ExitStack()
        # Lightning's own handlers would leave without saving on TERM, and requeue the job behind our back on USR1.
        trainer._signal_connector.register_signal_handlers = lambda: None
        self._patches.callback(delattr, trainer._signal_connector, "register_signal_handlers")

    def resume(self) -> None:
        """Has Lightning restore the run's checkpoint, if there is one, in place of any `ckpt_path`."""
        rank, connector = self.rank, self.trainer._checkpoint_connector
        if not (saved := rank.load()):
            return
        checkpoint = rank.saved_value("lightning")
        if rank.has_same_ranks:
            self._own = {key: rank.saved_value(key) for key in ("random", "loaders")}
        elif saved["loaders"] and not saved["is_between_epochs"]:
            count = len(saved["rank_differences"])
            raise UserError(
                f"{rank.run.checkpoint(rank.step)} has a loader's place for each of {count} ranks. Resume on {count}."
            )
        checkpoint["loops"]["fit_loop"]["state_dict"] = {}  # Lightning would give all ranks rank 0's place in the data
        self._first_step, self._is_between_epochs = saved["step"], saved["is_between_epochs"]
        self.trainer.should_stop = saved["should_stop"]

        def start_from_ours(*arguments: Any, **keywords: Any) -> None:
            del connector.resume_start
            connector._loaded_checkpoint = checkpoint

        connector.resume_start = start_from_ours

    def begin(self) -> None:
        rank, trainer = self.rank, self.trainer
        if self._first_step and trainer.global_step != self._first_step:
            raise UserError(
                f"Lightning is at step {trainer.global_step}, though it was given {rank.run.checkpoint(rank.step)}. "
                "A callback such as LearningRateFinder has reset it. Run the Tuner before `fit` instead."
            )
        rank.step = trainer.global_step
        total = trainer.estimated_stepping_batches if trainer.lightning_module.automatic_optimization else -1
        self._register()
        rank.begin(int(total) if 0 <= total < math.inf else None, survivors_save=False)
        optimizers = {str(index): optimizer for index, optimizer in enumerate(trainer.optimizers)}
        rank.steer(optimizers, [each.scheduler for each in trainer.lr_scheduler_configs])
        self._new_metrics()  # of the sanity check
        if self._first_step and not trainer.fit_loop.done:
            self._take_up_the_data()
        if self._own:
            set_random_state(self._own["random"], self._generators())
        self._patches.enter_context(self._buckets.watching())
        self._patches.callback(call_after(trainer.fit_loop.epoch_loop, "on_advance_end", self._after_batch))
        self._patches.callback(call_after(trainer.fit_loop, "on_advance_end", self._after_epoch))

    def start_validation(self) -> None:
        if self.rank.has_begun and not self.rank.has_ended:
            self.rank.stopwatch.switch("validation")

    def log_new_metrics(self) -> None:
        if self.rank.has_begun:
            self.rank.log_at(
                self.trainer.global_step, {name: as_number(name, each) for name, each in self._new_metrics().items()}
            )

    def finish(self) -> None:
        self._patches.close()
        self.rank.step = self.trainer.global_step
        self.rank.end_loop(save=self.rank.step > self._first_step)

    def leave(self) -> None:
        if self.rank.has_begun:
            self._patches.close()
            self.rank.leave_loop()

    def _after_batch(self) -> None:
        """After the batch's validation too. A batch that has only accumulated gradients is no step."""
        rank, trainer = self.rank, self.trainer
        trainer.fit_loop._restarting = self._is_between_epochs = False  # the first would skip ReduceLROnPlateau
        rank.stopwatch.switch("compute")
        rank.log(self._new_metrics())
        if trainer.global_step > rank.step:
            rank.step = trainer.global_step
            if not trainer.is_last_batch:  # or a resume would skip the hooks at the epoch's end
                rank.end_step()

    def _after_epoch(self) -> None:
        self._is_between_epochs = True
        self.log_new_metrics()
        self.rank.end_epoch()
        self.rank.end_step(self.trainer.current_epoch)

    def _new_metrics(self) -> dict[str, Any]:
        """Lightning keeps each metric until it is logged again."""
        metrics = self.trainer.callback_metrics
        new = {name: value for name, value in metrics.items() if value is not self._seen_metrics.get(name)}
        self._seen_metrics = dict(metrics)
        return {name: value for name, value in new.items() if name != "step"}

    def _register(self) -> None:
        rank, trainer = self.rank, self.trainer

        def checkpoint() -> dict[str, Any]:
            whole = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
            return {key: value for key, value in whole.items() if key not in _SETTINGS}

        self._buckets = DdpBuckets({"model": trainer.strategy.model})
        rank.register(
            "lightning",
            State(checkpoint, parameters=trainer.lightning_module.parameters, places_tensors=True),
            Scope.FIRST_RANK,
        )
        rank.register("buckets", self._buckets.state(), Scope.FIRST_RANK)
        rank.register("should_stop", State(lambda: trainer.should_stop), Scope.REPLICATED)
        rank.register("is_between_epochs", State(lambda: self._is_between_epochs), Scope.REPLICATED)
        rank.register("random", random_state(self._generators), Scope.PER_RANK)
        rank.register("loaders", State(lambda: trainer.fit_loop._combined_loader._state_dicts()), Scope.PER_RANK)

    def _take_up_the_data(self) -> None:
        """Lightning has started the loaders before it told their samplers the epoch, so they start again."""
        loop = self.trainer.fit_loop
        if self._is_between_epochs:  # then the next epoch is like any other
            loop._resuming_from_checkpoint = False
            loop._restarting = loop.epoch_loop._restarting = loop.epoch_loop.val_loop._restarting = False
            return
        loaders = loop._combined_loader.flattened
        for loader in loaders:
            sys.modules[type(loop).__module__]._set_sampler_epoch(loader, self.trainer.current_epoch)
        if self._own:
            loop._combined_loader._load_state_dicts(self._own["loaders"])
        iter(loop._data_fetcher)
        if doubt := self._doubt_about(loaders):
            self.rank.progress.remark(f"In epoch {self.trainer.current_epoch}, {doubt}")

    def _doubt_about(self, loaders: list[Any]) -> str | None:
        if not all(map(is_stateful, loaders)):
            return "Lightning reads the rest from the start of its loader. A StatefulDataLoader would keep its place."
        if self.trainer.fit_loop._data_fetcher.length is None:
            return "a batch is lost: Lightning reads one ahead in a loader with no length."
        samplers = (getattr(getattr(loader, "batch_sampler", None), "sampler", None) for loader in loaders)
        if any(type(sampler).__name__ == "DistributedSamplerWrapper" for sampler in samplers):
            return "Lightning's wrapper may have shuffled the rest anew. Give the loader a DistributedSampler."
        return None

    def _generators(self) -> dict[str, Any]:
        loaders = self.trainer.fit_loop._combined_loader.flattened
        return {
            f"{index}.{name}": each
            for index, loader in enumerate(loaders)
            for name, each in generators_of(loader).items()
        }
