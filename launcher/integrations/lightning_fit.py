"""Saves and resumes Lightning's fit loop.

Lightning's own restart skips hooks and begins the loader anew. So a resumed fit starts as the first one did, and is put
in the saved place once `on_train_start` has run. Lightning never learns that it was stopped.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from copy import deepcopy
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from launcher.core.attributes import Attributes, by_class
from launcher.core.ddp_buckets import DdpBuckets
from launcher.core.digest import exact_digest
from launcher.core.lines import as_number
from launcher.core.random_state import random_state, set_random_state
from launcher.core.registry import Scope, State
from launcher.core.script import ScriptRank
from launcher.data.loaders import Loaders
from launcher.errors import UserError
from launcher.integrations import lightning_state as state
from launcher.integrations.lightning_data import TrainingData
from launcher.integrations.replay import Replay
from launcher.integrations.weights import OtherWeights, groups_of, regroup
from launcher.integrations.wrapping import after, around, changed, nothing

# A resume does not read these, and they may hold any object.
_SETTINGS = ("hyper_parameters", "hparams_type", "datamodule_hyper_parameters", "datamodule_hparams_type")
# Lightning's own attributes that hold addresses or clocks, or that it saves or makes again by itself.
_LEFT_OUT = (
    *("_current_fx_name", "_metric_attributes", "_last_time_checked", "_train_start_time", "_last_val_time"),
    *("_average_model", "_sampler_list", "val_check_batch", "_iterator"),
    *("fit_loop", "validate_loop", "test_loop", "predict_loop"),
)


class Fit:
    """One call of `Trainer.fit` as a rank of a run."""

    def __init__(self, rank: ScriptRank, trainer: Any) -> None:
        if not trainer.strategy.lightning_restore_optimizer:
            raise UserError(
                f"LauncherCallback cannot save the sharded state of {type(trainer.strategy).__name__}. "
                "Drop it, and let Lightning's ModelCheckpoint and `ckpt_path` resume the run."
            )
        self.rank, self.trainer = rank, trainer
        self.is_starting = False  # the Tuner's fits start without this callback
        self._loop, self._val_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop.val_loop
        self._seen_metrics: dict[str, Any] = {}
        self._first_step, self._is_between_epochs, self._goes_on_in_an_epoch = 0, False, False
        self._start: dict[str, Any] = {}  # what the first attempt made its loaders from
        self._loaders = Loaders(rank)
        self._data = TrainingData(self._loaders, trainer)
        self._patches, self._in_resumed_epoch = ExitStack(), ExitStack()
        self._patches.callback(self._loaders.close)
        self._patch(self._data.following())
        # Lightning's own handlers would leave without saving on TERM, and requeue the job behind our back on USR1.
        self._patch(changed(trainer._signal_connector, register_signal_handlers=nothing))
        self._patch(after(self._loop, "on_run_start", lambda: self.begin() if self.is_starting else None))
        if saved := rank.load():
            self._first_step, self._is_between_epochs = saved["step"], saved["is_between_epochs"]
            self._data.is_followed = False
            self._patch(changed(trainer._checkpoint_connector, resume_start=self._start_without_ckpt_path))
            self._patch(changed(trainer, _run_sanity_check=self._make_validation_loaders))

    def set_up(self) -> None:
        if self.rank.saved.get("fit"):
            self._start = deepcopy(self.rank.saved_value("fit")["start"])
            progress = self._loop.epoch_progress.current
            progress.processed = progress.completed = self._start["epoch"]
            if self._start["datamodule"]:
                self.trainer.datamodule.load_state_dict(deepcopy(self._start["datamodule"]))

    def watch(self) -> None:
        """From here on, what changes is saved."""
        trainer, module = self.trainer, self.trainer.lightning_module
        self._start.setdefault("datamodule", trainer.datamodule and deepcopy(trainer.datamodule.state_dict()))
        if module.device.type == "cuda":  # Lightning lets DDP broadcast the weights on a stream that nothing waits for
            torch.cuda.synchronize(module.device)
        self._weights = OtherWeights(module) if self.rank.world.size > 1 else None
        self._attributes = Attributes(
            self.rank.world, self._owners, self._data_owners, self._saved_by_lightning, _LEFT_OUT
        )
        self._data.attributes = self._attributes
        position = State(lambda: state.position_of(trainer), lambda saved: state.set_position(trainer, saved))
        self._replay = Replay(self.rank, module, self._attributes, position, self._parts)

    def begin(self) -> None:
        rank, trainer, loop = self.rank, self.trainer, self._loop
        self.is_starting = False
        self._start.setdefault("epoch", max(loop._last_train_dl_reload_epoch, 0))
        self._attributes.marks()  # of the loaders, which are new
        self._data.end_validation()  # the sanity check
        self._register()
        self._patch(state.overwriting_lost_steps(rank, trainer))
        if rank.saved:
            rank.restore()
            self._restore()
        rank.step = trainer.global_step
        total = trainer.estimated_stepping_batches if trainer.lightning_module.automatic_optimization else -1
        rank.begin(int(total) if 0 <= total < math.inf else None, survivors_save=False)
        optimizers = {str(index): optimizer for index, optimizer in enumerate(trainer.optimizers)}
        rank.steer(optimizers, [each.scheduler for each in trainer.lr_scheduler_configs])
        self._new_metrics()
        self._patch(self._buckets.watching())
        self._patch(around(loop, "on_advance_start", self._start_epoch))
        self._patch(around(self._val_loop, "setup_data", self._set_up_validation))
        self._patch(after(loop.epoch_loop, "on_advance_end", self._after_batch))
        self._patch(after(loop, "on_advance_end", self._after_epoch))
        self._patch(around(loop, "on_run_end", self.finish))

    def start_validation(self) -> None:
        if self.rank.has_begun and not self.rank.has_ended:
            self.rank.stopwatch.switch("validation")

    def log_new_metrics(self) -> None:
        if self.rank.has_begun:
            self.rank.log_at(
                self.trainer.global_step, {name: as_number(name, each) for name, each in self._new_metrics().items()}
            )

    def finish(self, call_last_hooks: Callable[[], None]) -> None:
        """The last checkpoint is from before `on_train_end`, so that a later attempt can call that again."""
        rank, module = self.rank, self.trainer.lightning_module
        rank.step = self.trainer.global_step
        if rank.step > self._first_step:
            rank.save(is_last=True, is_final=True)
            rank.checkpointer.wait()
        before = exact_digest(module.state_dict())
        call_last_hooks()
        if exact_digest(module.state_dict()) != before:  # by an average, say
            rank.register("lightning", State(lambda: {"state_dict": module.state_dict()}), Scope.FIRST_RANK)
            rank.checkpointer.save_final_weights(rank.step, None)
        self._patches.close()
        rank.end_loop(save=False)

    def leave(self) -> None:
        self._in_resumed_epoch.close()
        self._patches.close()
        if self.rank.has_begun:
            self.rank.leave_loop()

    def _patch(self, patch: Any) -> None:
        self._patches.enter_context(patch)

    def _start_epoch(self, original: Callable[[], None]) -> None:
        if not self._goes_on_in_an_epoch:
            self._replay.record("epoch", original)

    def _set_up_validation(self, original: Callable[[], None]) -> None:
        if self._val_loop._combined_loader is None or self._val_loop._should_reload_val_dl:
            self._replay.record("validation", original)

    def _after_batch(self) -> None:
        """After the batch's validation too. A batch that has only accumulated gradients is no step."""
        rank, trainer = self.rank, self.trainer
        self._is_between_epochs = False
        self._data.end_validation()
        rank.stopwatch.switch("compute")
        rank.log(self._new_metrics())
        if trainer.global_step > rank.step:
            rank.step = trainer.global_step
            if not (trainer.is_last_batch or self._loop.epoch_loop.done):  # then it saves after the epoch's hooks
                rank.end_step()

    def _after_epoch(self) -> None:
        self._in_resumed_epoch.close()
        self._is_between_epochs, self._goes_on_in_an_epoch = True, False
        self._data.end_epoch()
        self.rank.step = self.trainer.global_step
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
            with changed(self._loop, on_save_checkpoint=dict):  # without rank 0's place in the data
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
        rank.register("random", random_state(dict), Scope.PER_RANK)
        rank.register("replay", State(self._replay.state_dict, places_tensors=True), Scope.PER_RANK)
        rank.register("fit", State(self._rest, places_tensors=True), Scope.PER_RANK)

    def _rest(self) -> dict[str, Any]:
        trainer, module = self.trainer, self.trainer.lightning_module
        # DDP keeps only those parameters alike that were trained when it was made.
        weights = self._weights.state_dict(self._weights.was_trained_at_first) if self._weights else {}
        moments = [
            {
                name: optimizer.state[each]
                for name, each in module.named_parameters()
                if name in weights and each in optimizer.state
            }
            for optimizer in trainer.optimizers
        ]
        return {
            "start": self._start,
            "groups": groups_of(trainer.optimizers, module),
            "logged": state.logged_sums(trainer),
            "combined_loader": self._data.state_dict(),
            "gradients": {} if module.automatic_optimization else state.gradients_of(module),
            "weights": weights,
            "moments": moments,
            "sends_buffers": getattr(trainer.strategy.model, "require_forward_param_sync", True),
        }

    def _start_without_ckpt_path(self, path: Any = None, *arguments: Any, **keywords: Any) -> None:
        connector = self.trainer._checkpoint_connector
        connector._ckpt_path = path
        if not self.rank.saved.get("fit"):  # an earlier release has left the rest to Lightning
            connector._loaded_checkpoint = self._lightnings_checkpoint()

    def _lightnings_checkpoint(self) -> dict[str, Any]:
        checkpoint = self.rank.saved_value("lightning")
        checkpoint["loops"]["fit_loop"]["state_dict"] = {}
        return checkpoint

    def _make_validation_loaders(self) -> None:
        """All that a resume repeats of the sanity check."""
        trainer = self.trainer
        if trainer.enable_validation and trainer.num_sanity_val_steps > 0:
            trainer.sanity_checking = True
            self._val_loop.setup_data()
            trainer.training = True

    def _restore(self) -> None:
        rank, trainer, is_in_epoch = self.rank, self.trainer, not self._is_between_epochs
        trainer.should_stop = rank.saved["should_stop"]
        if rank.saved.get("fit"):
            self._restore_all(is_in_epoch)
        else:
            self._restore_of_an_earlier_release(is_in_epoch)
        if rank.has_same_ranks:
            set_random_state(rank.saved_value("random"))
        if is_in_epoch:
            self._goes_on_in_an_epoch = True
            self._in_resumed_epoch.enter_context(changed(self._loop.epoch_loop, reset=nothing))
            # It starts the loaders in any epoch but a resumed one.
            self._in_resumed_epoch.enter_context(around(self._loop.epoch_loop, "on_run_start", self._without_start))

    def _without_start(self, original: Callable[[Any], None], fetcher: Any) -> None:
        with changed(self._loop, _resuming_from_checkpoint=True):
            original(fetcher)

    def _restore_all(self, is_in_epoch: bool) -> None:
        rank, trainer, module = self.rank, self.trainer, self.trainer.lightning_module
        checkpoint, rest, replay = self._lightnings_checkpoint(), rank.saved_value("fit"), rank.saved["replay"]
        connector = trainer._checkpoint_connector
        with state.keeping_folders(state.model_checkpoints(trainer), checkpoint["callbacks"]):
            self._repeat_starts(replay, checkpoint["state_dict"], is_in_epoch)
            self._data.resume(self._start["epoch"])
            connector._loaded_checkpoint = checkpoint
            connector.restore_model()
            connector.restore_datamodule()
            connector.restore_callbacks()
            regroup(trainer.optimizers, module, rest["groups"])
            connector.restore_training_state()
            connector.resume_end()
            if is_in_epoch:
                self._data.go_on(rest["combined_loader"])
            self._replay.finish(replay)
        if is_in_epoch and not rank.has_same_ranks:
            self._data.count_anew()
        state.set_logged_sums(trainer, rest["logged"])
        state.set_gradients(module, rest["gradients"])
        if self._weights and rank.has_same_ranks:
            self._weights.load_state_dict(rest["weights"])
            for optimizer, moments in zip(trainer.optimizers, rest["moments"], strict=True):
                for name, values in moments.items():
                    for key, value in (own := optimizer.state[module.get_parameter(name)]).items():
                        own[key] = values[key].to(value.device, copy=True) if isinstance(value, Tensor) else values[key]
        if isinstance(trainer.strategy.model, DistributedDataParallel):
            trainer.strategy.model.require_forward_param_sync = rest["sends_buffers"]

    def _repeat_starts(self, replay: Any, weights: dict[str, Any], is_in_epoch: bool) -> None:
        """The hooks see the saved weights, as far as those fit yet, and what they log goes nowhere."""
        trainer, module = self.trainer, self.trainer.lightning_module
        shapes = {name: each.shape for name, each in module.state_dict().items() if isinstance(each, Tensor)}
        fitting = {name: each for name, each in weights.items() if shapes.get(name, False) == getattr(each, "shape", 0)}
        module.load_state_dict(fitting, strict=False)

        def make_validation_loaders() -> None:
            trainer.validating = True
            self._val_loop.setup_data()
            trainer.training = True

        with ExitStack() as patches:
            for logger in trainer.loggers:
                patches.enter_context(changed(logger, log_metrics=nothing))
            calls = {"epoch": self._loop.on_advance_start, "validation": make_validation_loaders}
            self._replay.repeat(replay, calls, is_in_epoch)

    def _restore_of_an_earlier_release(self, is_in_epoch: bool) -> None:
        """It knew the place only of a loader with a state of its own."""
        rank = self.rank
        state.forget_the_restart(self.trainer)
        self._data.is_followed = True
        if is_in_epoch and (loaders := rank.saved_value("loaders")) and not rank.has_same_ranks:
            count = len(rank.saved["rank_differences"])
            raise UserError(
                f"{rank.run.checkpoint(rank.step)} has a loader's place for each of {count} ranks. Resume on {count}."
            )
        if is_in_epoch:
            self._loop._combined_loader._load_state_dicts(loaders)
            self._data.go_on({})
        for name, generator in rank.saved_value("random")["own"].items() if rank.has_same_ranks else ():
            index, _, path = name.split(".", 2)  # such as 0.loader.sampler.generator
            attrgetter(path)(self._loop._combined_loader.flattened[int(index)]).set_state(generator)

    def _owners(self) -> dict[str, Any]:
        callbacks = state.part_of_lightning(self.trainer, "callbacks")
        own = (each for each in self.trainer.callbacks if not isinstance(each, callbacks.ProgressBar | callbacks.Timer))
        return {"module": self.trainer.lightning_module} | by_class(own)

    def _data_owners(self) -> dict[str, Any]:
        return {"trainer": self.trainer, "datamodule": self.trainer.datamodule} | self._data.owners()

    def _parts(self) -> dict[str, Any]:
        trainer = self.trainer
        parts = {"training loader": self._loop._data_fetcher, "validation loader": self._val_loop._max_batches}
        parts |= {f"optimizer {index}": each for index, each in enumerate(trainer.optimizers)}
        return parts | {f"scheduler {index}": each.scheduler for index, each in enumerate(trainer.lr_scheduler_configs)}

    def _saved_by_lightning(self) -> Iterator[Any]:
        trainer = self.trainer
        yield from (
            *trainer.lightning_module.modules(),
            *trainer.callbacks,
            *trainer.optimizers,
            trainer.strategy.model,
        )
        yield from (each.scheduler for each in trainer.lr_scheduler_configs)
