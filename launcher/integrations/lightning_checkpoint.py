"""All that is saved of a Lightning fit, and how a fit that has just started gets it back."""

from collections.abc import Iterator
from contextlib import ExitStack
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from launcher.core import upgrade
from launcher.core.owners import by_class
from launcher.core.random_state import set_random_state
from launcher.core.registry import Scope, State
from launcher.core.script import ScriptRank
from launcher.data.loaders import Loaders
from launcher.integrations import lightning_state as state
from launcher.integrations.attributes import TrainerAttributes
from launcher.integrations.lightning_data import TrainingData
from launcher.integrations.lost import MODEL
from launcher.integrations.replay import Replay
from launcher.integrations.weights import groups_of, regroup
from launcher.integrations.wrapping import changed, nothing

# A resume does not read these, and they may hold any object.
_SETTINGS = ("hyper_parameters", "hparams_type", "datamodule_hyper_parameters", "datamodule_hparams_type")
# Lightning's own attributes that hold addresses or clocks, or that it saves or makes again by itself.
_LEFT_OUT = (
    *("_current_fx_name", "_metric_attributes", "_last_time_checked", "_train_start_time", "_last_val_time"),
    *("_average_model", "best_k_models", "_sampler_list", "val_check_batch", "_iterator"),
    *("fit_loop", "validate_loop", "test_loop", "predict_loop"),
)


class FitState:
    def __init__(self, rank: ScriptRank, trainer: Any, patches: ExitStack) -> None:
        self._rank, self._trainer, self._module, self._patches = rank, trainer, trainer.lightning_module, patches
        self._loop, self._val_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop.val_loop
        self._start: dict[str, Any] = {}  # what the first attempt made its loaders from
        patches.callback((loaders := Loaders(rank)).close)
        self.data = TrainingData(loaders, trainer)
        patches.enter_context(self.data.following())
        saved = rank.load()
        self.is_between_epochs = saved.get("is_between_epochs", False)
        if saved:
            self.data.is_followed = False
            patches.enter_context(changed(trainer._checkpoint_connector, resume_start=self._start_without_ckpt_path))
            patches.enter_context(changed(trainer, _run_sanity_check=self._make_loaders_of_the_sanity_check))

    def set_up(self) -> None:
        if self._rank.saved and not upgrade.is_lightnings_alone(self._rank.saved):
            self._start = deepcopy(self._rank.saved_value("fit")["start"])
            progress = self._loop.epoch_progress.current
            progress.processed = progress.completed = self._start["epoch"]
            if self._start["datamodule"]:
                self._trainer.datamodule.load_state_dict(deepcopy(self._start["datamodule"]))

    def watch(self) -> None:
        """From here on, what changes is saved."""
        rank, trainer, module = self._rank, self._trainer, self._module
        self._start.setdefault("datamodule", trainer.datamodule and deepcopy(trainer.datamodule.state_dict()))
        if module.device.type == "cuda":  # Lightning lets DDP broadcast the weights on a stream that nothing waits for
            torch.cuda.synchronize(module.device)
        attributes = TrainerAttributes(rank, self._owners, self._data_owners, self._saved_by_lightning, _LEFT_OUT)
        self.data.attributes = attributes
        position = State(lambda: state.position_of(trainer), lambda saved: state.set_position(trainer, saved))
        self.replay = Replay(rank, module, attributes, position, self._parts)

    def begin(self) -> None:
        rank, trainer = self._rank, self._trainer
        self._start.setdefault("epoch", max(self._loop._last_train_dl_reload_epoch, 0))
        self.data.end_validation()  # the sanity check
        lightning = State(self._lightnings_own, parameters=self._module.parameters, places_tensors=True)
        rank.register("lightning", lightning, Scope.LIKE_FIRST)
        rank.register("should_stop", State(lambda: trainer.should_stop), Scope.REPLICATED)
        rank.register("is_between_epochs", State(lambda: self.is_between_epochs), Scope.REPLICATED)
        rank.register("fit", State(self._rest, places_tensors=True), Scope.PER_RANK)
        self._patches.enter_context(self.replay.training(trainer.strategy.model))
        if not rank.saved:
            return
        trainer.should_stop = rank.saved["should_stop"]
        if upgrade.is_lightnings_alone(rank.saved):
            state.forget_the_restart(trainer)
            self.data.is_followed = True
            upgrade.place_lightnings_loaders(rank, self._loop._combined_loader, lambda: self.data.go_on({}))
        else:
            self._restore(rank.saved_value("fit"))
        if rank.has_same_ranks:
            set_random_state(rank.saved_value("random"))

    def _lightnings_own(self) -> dict[str, Any]:
        with changed(self._loop, on_save_checkpoint=dict):  # without rank 0's place in the data
            whole = self._trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
        return {key: value for key, value in whole.items() if key not in _SETTINGS}

    def _rest(self) -> dict[str, Any]:
        trainer, module = self._trainer, self._module
        return {
            "start": self._start,
            "groups": groups_of(trainer.optimizers, module),
            "logged": state.logged_sums(trainer),
            "combined_loader": self.data.state_dict(),
            "gradients": {} if module.automatic_optimization else state.gradients_of(module),
        }

    def _start_without_ckpt_path(self, path: Any = None, *arguments: Any, **keywords: Any) -> None:
        connector = self._trainer._checkpoint_connector
        connector._ckpt_path = path
        if upgrade.is_lightnings_alone(self._rank.saved):
            connector._loaded_checkpoint = self._rank.saved_value("lightning")

    def _make_loaders_of_the_sanity_check(self) -> None:
        """All that a resume repeats of it."""
        if self._trainer.enable_validation and self._trainer.num_sanity_val_steps > 0:
            self._make_validation_loaders("sanity_checking")

    def _make_validation_loaders(self, stage: str = "validating") -> None:
        setattr(self._trainer, stage, True)
        self._val_loop.setup_data()
        self._trainer.training = True

    def _restore(self, rest: dict[str, Any]) -> None:
        rank, trainer, module, is_in_epoch = self._rank, self._trainer, self._module, not self.is_between_epochs
        checkpoint, connector = rank.saved_value("lightning"), trainer._checkpoint_connector
        with state.keeping_folders(state.model_checkpoints(trainer), checkpoint["callbacks"]):
            self._repeat_starts(checkpoint["state_dict"], is_in_epoch)
            self.data.resume(self._start["epoch"])
            connector._loaded_checkpoint = checkpoint
            connector.restore_model()
            connector.restore_datamodule()
            connector.restore_callbacks()
            regroup(trainer.optimizers, module, rest["groups"])
            connector.restore_training_state()
            connector.resume_end()
            if is_in_epoch:
                self.data.go_on(rest["combined_loader"])
            self.replay.finish()
        if is_in_epoch and not rank.has_same_ranks:
            self.data.count_anew()
        state.set_logged_sums(trainer, rest["logged"])
        state.set_gradients(module, rest["gradients"])

    def _repeat_starts(self, weights: dict[str, Any], is_in_epoch: bool) -> None:
        """The hooks see the saved weights, as far as those fit yet, and what they log goes nowhere."""
        shapes = {name: each.shape for name, each in self._module.state_dict().items() if isinstance(each, Tensor)}
        fitting = {name: each for name, each in weights.items() if shapes.get(name, False) == getattr(each, "shape", 0)}
        self._module.load_state_dict(fitting, strict=False)
        with ExitStack() as patches:
            for logger in self._trainer.loggers:
                patches.enter_context(changed(logger, log_metrics=nothing))
            calls = {"epoch": self._loop.on_advance_start, "validation": self._make_validation_loaders}
            self.replay.repeat(calls, is_in_epoch)

    def _owners(self) -> dict[str, Any]:
        callbacks = state.part_of_lightning(self._trainer, "callbacks")
        left_out = callbacks.ProgressBar | callbacks.Timer
        return {MODEL: self._module} | by_class(
            each for each in self._trainer.callbacks if not isinstance(each, left_out)
        )

    def _data_owners(self) -> dict[str, Any]:
        return {"trainer": self._trainer, "datamodule": self._trainer.datamodule} | self.data.owners()

    def _parts(self) -> dict[str, Any]:
        trainer = self._trainer
        parts = {"training loader": self._loop._data_fetcher, "validation loader": self._val_loop._max_batches}
        parts |= {f"optimizer {index}": each for index, each in enumerate(trainer.optimizers)}
        return parts | {f"scheduler {index}": each.scheduler for index, each in enumerate(trainer.lr_scheduler_configs)}

    def _saved_by_lightning(self) -> Iterator[Any]:
        trainer = self._trainer
        yield from (*self._module.modules(), *trainer.callbacks, *trainer.optimizers, trainer.strategy.model)
        yield from (each.scheduler for each in trainer.lr_scheduler_configs)
