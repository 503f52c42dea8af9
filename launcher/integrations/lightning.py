"""For Lightning: `Trainer(callbacks=[LauncherCallback()])`."""

import math
from contextlib import ExitStack
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from launcher.errors import UserError
from launcher.integrations.wrapping import call_after
from launcher.session.script.objects import is_stateful
from launcher.session.script.random_state import get_random_state, set_random_state
from launcher.session.script.rank import ScriptRank, State

__all__ = ["LauncherCallback"]

# Lightning comes under two names, and each refuses the other's callbacks.
_PACKAGES = [name for name in ("lightning.pytorch", "pytorch_lightning") if find_spec(name.partition(".")[0])]
_BASES = [import_module(name).Callback for name in _PACKAGES or ["lightning.pytorch"]]

# A resume does not read these, and they may hold any object.
_SETTINGS = ("hyper_parameters", "hparams_type", "datamodule_hyper_parameters", "datamodule_hparams_type")


class LauncherCallback(*_BASES):  # type: ignore[misc]
    """Saves `fit` when due and at every signal, resumes it, and reports its progress. Outside a run it does nothing."""

    def __init__(self) -> None:
        self._fit: _Fit | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {"_fit": None}  # a copy of the trainer is no rank of the run

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit":
            return
        if self._fit is None or self._fit.rank.has_begun:  # the Tuner sets up a fit that never begins
            rank = ScriptRank.join("Lightning")
            self._fit = rank and _Fit(rank, trainer)  # type: ignore[assignment]

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._fit:
            self._fit.begin()

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if self._fit:
            self._fit.start_validation()

    def on_validation_batch_end(self, trainer: Any, *arguments: Any, **keywords: Any) -> None:
        if self._fit:
            self._fit.rank.progress.tick()

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self._fit:
            self._fit.write_new_metrics()

    def on_test_end(self, trainer: Any, pl_module: Any) -> None:
        if self._fit:
            self._fit.write_new_metrics()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._fit:
            self._fit.finish()

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        if self._fit and not self._fit.rank.has_begun:  # it was resumed at its end
            self._fit.begin()
            self._fit.finish()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if self._fit:
            self._fit.leave()


class _Fit:
    def __init__(self, rank: ScriptRank, trainer: Any) -> None:
        if not trainer.strategy.lightning_restore_optimizer:
            raise UserError(
                f"LauncherCallback cannot save the sharded state of {type(trainer.strategy).__name__}. "
                "Drop it, and let Lightning's ModelCheckpoint and `ckpt_path` resume the run."
            )
        self.rank, self.trainer = rank, trainer
        self._seen_metrics: dict[str, Any] = {}
        self._random: dict[str, Any] | None = None
        self._first_step = 0
        self._patches = ExitStack()
        # Lightning's own handlers would leave without saving on TERM, and requeue the job behind our back on USR1.
        self._replace(trainer._signal_connector, "register_signal_handlers", lambda: None)
        if saved := rank.load():
            self._resume(saved)

    def _resume(self, saved: dict[str, Any]) -> None:
        checkpoint, connector = saved["lightning"], self.trainer._checkpoint_connector
        if own := self.rank.own_part(saved):
            self._random = own["random"]
            checkpoint["loops"]["fit_loop"]["state_dict"] = own["loaders"]
        elif checkpoint["loops"]["fit_loop"]["state_dict"]:
            before = len(saved["ranks"])
            raise UserError(
                f"{self.rank.checkpoint} has a loader's place for each of {before} ranks. Resume on {before}."
            )
        self._first_step, self.trainer.should_stop = saved["step"], saved["should_stop"]

        def start_from_ours(*arguments: Any, **keywords: Any) -> None:
            connector._loaded_checkpoint = dict(checkpoint)
            checkpoint.clear()  # Lightning frees its copy once it has restored it

        self._replace(connector, "resume_start", start_from_ours)  # ours is later than any `ckpt_path`

    def begin(self) -> None:
        rank, trainer = self.rank, self.trainer
        rank.step = trainer.global_step
        total = trainer.estimated_stepping_batches if trainer.lightning_module.automatic_optimization else -1
        rank.begin(int(total) if 0 <= total < math.inf else None, self._state)
        self._new_metrics()  # of the sanity check
        if self._random:
            set_random_state(self._random)
        self._remark_on_loaders()
        self._patches.callback(call_after(trainer.fit_loop.epoch_loop, "on_advance_end", self._after_batch))
        self._patches.callback(call_after(trainer.fit_loop, "on_advance_end", self._after_epoch))

    def start_validation(self) -> None:
        if self.rank.has_begun and not self.rank.has_ended:
            self.rank.stopwatch.switch("validation")

    def write_new_metrics(self) -> None:
        if self.rank.has_begun:
            self.rank.write(self._new_metrics(), self.trainer.global_step)

    def finish(self) -> None:
        self._patches.close()
        self.rank.step = self.trainer.global_step
        self.rank.finish(save=self.rank.step > self._first_step)

    def leave(self) -> None:
        if self.rank.has_begun:
            self._patches.close()
            self.rank.leave_loop()

    def _after_batch(self) -> None:
        """After the batch's validation too. A batch that has only accumulated gradients is no step."""
        rank, trainer = self.rank, self.trainer
        rank.stopwatch.switch("compute")
        rank.log(self._new_metrics())
        if trainer.global_step > rank.step:
            rank.step = trainer.global_step
            if not trainer.is_last_batch:  # or a resume would skip the hooks at the epoch's end
                rank.after_step()

    def _after_epoch(self) -> None:
        self.write_new_metrics()
        self.rank.after_epoch()
        self.rank.after_step(save=self.rank.is_save_due_at(self.trainer.current_epoch))

    def _new_metrics(self) -> dict[str, Any]:
        """Lightning keeps each metric until it is logged again."""
        metrics = self.trainer.callback_metrics
        new = {name: value for name, value in metrics.items() if value is not self._seen_metrics.get(name)}
        self._seen_metrics = dict(metrics)
        return {name: value for name, value in new.items() if name != "step"}

    def _state(self) -> State:
        checkpoint = self.trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
        shared = {
            "lightning": {key: value for key, value in checkpoint.items() if key not in _SETTINGS},
            "should_stop": self.trainer.should_stop,
        }
        # Lightning would give rank 0's place in the data to all ranks.
        return State(shared, {"random": get_random_state(), "loaders": checkpoint["loops"]["fit_loop"]["state_dict"]})

    def _remark_on_loaders(self) -> None:
        loop = self.trainer.fit_loop
        done = loop.epoch_loop.batch_progress.current.completed
        if 0 < done < self.trainer.num_training_batches and not all(map(is_stateful, loop._combined_loader.flattened)):
            self.rank.progress.remark(
                f"Lightning reads the rest of epoch {self.trainer.current_epoch} from the start of its loader. "
                "A StatefulDataLoader would go on from its place."
            )

    def _replace(self, owner: Any, method: str, replacement: Any) -> None:
        setattr(owner, method, replacement)
        self._patches.callback(delattr, owner, method)
