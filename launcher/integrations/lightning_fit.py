"""Lightning's fit loop as a rank of a run.

Lightning's own restart skips hooks and begins the loader anew. So a resumed fit starts as the first one did, and is put
in the saved place once `on_train_start` has run. Lightning never learns that it was stopped.
"""

import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from launcher.core.digest import exact_digest
from launcher.core.lines import as_number
from launcher.core.registry import Scope, State
from launcher.core.script import ScriptRank
from launcher.errors import UserError
from launcher.integrations.lightning_checkpoint import FitState
from launcher.integrations.lightning_state import overwriting_lost_steps
from launcher.integrations.wrapping import after, around, changed, nothing


class Fit:
    """One call of `Trainer.fit`."""

    def __init__(self, rank: ScriptRank, trainer: Any) -> None:
        if not trainer.strategy.lightning_restore_optimizer:
            raise UserError(
                f"LauncherCallback cannot save the sharded state of {type(trainer.strategy).__name__}. "
                "Drop it, and let Lightning's ModelCheckpoint and `ckpt_path` resume the run."
            )
        self.rank, self._trainer, self._loop = rank, trainer, trainer.fit_loop
        self.is_starting = False  # the Tuner's fits start without this callback
        self._seen_metrics: dict[str, Any] = {}
        self._patches, self._in_resumed_epoch = ExitStack(), ExitStack()
        patch = self._patches.enter_context
        # Lightning's own handlers would leave without saving on TERM, and requeue the job behind our back on USR1.
        trainer._signal_connector.register_signal_handlers = nothing  # for a later `test` too
        patch(after(self._loop, "on_run_start", lambda: self.begin() if self.is_starting else None))
        self.state = FitState(rank, trainer, self._patches)
        self._first_step = rank.step

    def begin(self) -> None:
        rank, trainer, loop, patch = self.rank, self._trainer, self._loop, self._patches.enter_context
        self.is_starting = False
        patch(overwriting_lost_steps(rank, trainer))
        self.state.begin()
        goes_on_in_an_epoch = rank.saved and not self.state.is_between_epochs
        rank.step = trainer.global_step
        total = trainer.estimated_stepping_batches if trainer.lightning_module.automatic_optimization else -1
        rank.begin(int(total) if 0 <= total < math.inf else None, survivors_save=False)
        optimizers = {str(index): optimizer for index, optimizer in enumerate(trainer.optimizers)}
        rank.steer(optimizers, [each.scheduler for each in trainer.lr_scheduler_configs])
        self._new_metrics()
        patch(around(loop, "on_advance_start", lambda start: self.state.replay.record("epoch", start)))
        patch(around(loop.epoch_loop.val_loop, "setup_data", self._set_up_validation))
        patch(after(loop.epoch_loop, "on_advance_end", self._after_batch))
        patch(after(loop, "on_advance_end", self._after_epoch))
        patch(around(loop, "on_run_end", self.finish))
        if goes_on_in_an_epoch:
            self._skip_the_epochs_start()

    def start_validation(self) -> None:
        if self.rank.has_begun and not self.rank.has_ended:
            self.rank.stopwatch.switch("validation")

    def log_new_metrics(self) -> None:
        if self.rank.has_begun:
            values = {name: as_number(name, each) for name, each in self._new_metrics().items()}
            self.rank.log_at(self._trainer.global_step, values)

    def finish(self, call_last_hooks: Callable[[], None]) -> None:
        """The last checkpoint is from before `on_train_end`, so that a later attempt can call that again."""
        rank, module = self.rank, self._trainer.lightning_module
        rank.step = self._trainer.global_step
        if rank.step > self._first_step:
            rank.save(is_last=True, is_final=True)
            rank.checkpointer.wait()
        before = exact_digest(module.state_dict())
        call_last_hooks()
        if exact_digest(module.state_dict()) != before:  # by an average, say
            rank.register("lightning", State(lambda: {"state_dict": module.state_dict()}), Scope.FIRST_RANK)
            rank.checkpointer.save_final_weights(rank.step, None)
        self._unpatch()
        rank.end_loop(save=False)

    def leave(self) -> None:
        self._unpatch()
        if self.rank.has_begun:
            self.rank.leave_loop()

    def _unpatch(self) -> None:
        self._in_resumed_epoch.close()
        self._patches.close()

    def _skip_the_epochs_start(self) -> None:
        def without_starting_loaders(original: Callable[[Any], None], fetcher: Any) -> None:
            with changed(self._loop, _resuming_from_checkpoint=True):
                original(fetcher)

        patch = self._in_resumed_epoch.enter_context
        patch(changed(self._loop, on_advance_start=nothing))
        patch(changed(self._loop.epoch_loop, reset=nothing))
        patch(around(self._loop.epoch_loop, "on_run_start", without_starting_loaders))

    def _set_up_validation(self, original: Callable[[], None]) -> None:
        val_loop = self._loop.epoch_loop.val_loop
        if val_loop._combined_loader is None or val_loop._should_reload_val_dl:
            self.state.replay.record("validation", original)

    def _after_batch(self) -> None:
        """After the batch's validation too. A batch that has only accumulated gradients is no step."""
        rank, trainer = self.rank, self._trainer
        self.state.is_between_epochs = False
        self.state.data.end_validation()
        self.state.replay.lost.check()
        rank.stopwatch.switch("compute")
        rank.log(self._new_metrics())
        if trainer.global_step > rank.step:
            rank.step = trainer.global_step
            if not (trainer.is_last_batch or self._loop.epoch_loop.done):  # then it saves after the epoch's hooks
                rank.end_step()

    def _after_epoch(self) -> None:
        self._in_resumed_epoch.close()
        self.state.is_between_epochs = True
        self.state.data.end_epoch()
        self.rank.step = self._trainer.global_step
        self.log_new_metrics()
        self.rank.end_epoch()
        self.rank.end_step(self._trainer.current_epoch)

    def _new_metrics(self) -> dict[str, Any]:
        """Lightning keeps each metric until it is logged again."""
        metrics = self._trainer.callback_metrics
        new = {name: value for name, value in metrics.items() if value is not self._seen_metrics.get(name)}
        self._seen_metrics = dict(metrics)
        return {name: value for name, value in new.items() if name != "step"}
