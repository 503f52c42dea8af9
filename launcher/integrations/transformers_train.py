"""Saves and resumes the Hugging Face Trainer's loop.

A resumed training starts as the first one did, and is put in the saved place once `on_train_begin` has run.
"""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from transformers import ProgressCallback
from transformers.trainer_utils import TrainOutput

from launcher.core.owners import by_class
from launcher.core.random_state import set_random_state
from launcher.core.registry import Scope, State
from launcher.core.script import ScriptRank
from launcher.data.loaders import Loaders
from launcher.errors import UserError
from launcher.integrations.attributes import TrainerAttributes
from launcher.integrations.lost import MODEL
from launcher.integrations.replay import Replay
from launcher.integrations.transformers_data import TrainingData
from launcher.integrations.transformers_files import TrainerFiles
from launcher.integrations.weights import OtherWeights, groups_of, regroup
from launcher.integrations.wrapping import after, around, changed, nothing

# The Trainer starts these afresh at a resume, so that its losses would leave out the steps before it.
_SUMS = ("_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step", "_initial_num_input_tokens_seen")
# No state of the script's: what we replace in a resumed epoch, and the loaders that the Trainer keeps.
_LEFT_OUT = ("_load_rng_state", "get_resumed_dataloader", "_eval_dataloaders")


class Training:
    """One call of `Trainer.train` as a rank of a run."""

    def __init__(self, rank: ScriptRank, trainer: Any) -> None:
        self._rank, self._trainer = rank, trainer
        self._patches, self._in_resumed_epoch = ExitStack(), ExitStack()
        self._output: TrainOutput | None = None
        self._files = TrainerFiles(rank, trainer)
        self._saved: dict[str, Any] | None = None  # what `_rest` gave. Checkpoints of earlier releases lack it
        self._epoch, self._is_between_epochs = 0, True
        self._updates_per_epoch: int | None = None
        self._seconds_before, self._start_time = 0.0, time.time()

    def run(self, train: Callable[[str | None], TrainOutput]) -> TrainOutput:
        rank, trainer = self._rank, self._trainer
        files = State(self._files.pack, is_copy=True, parameters=lambda: trainer.model.parameters())
        rank.register("files", files, Scope.FIRST_RANK)
        rank.register("output", State(lambda: self._output and list(self._output)), Scope.PER_RANK)
        if saved := rank.load():
            rank.world.from_first(lambda: self._files.unpack(saved["files"]))
            self._saved = rank.saved_value("training") if saved.get("training") else None
            if saved["output"]:
                return self._take_the_end(TrainOutput(*saved["output"]))
        try:
            with self._patches, self._in_resumed_epoch:
                self._hook_in()
                self._output = train(str(self._files.unpacked) if saved else None)
                rank.step = trainer.state.global_step
                rank.end_loop()
        finally:
            rank.leave_loop()
        return self._output

    def _hook_in(self) -> None:
        trainer, patch = self._trainer, self._patches.enter_context
        self._patches.callback((loaders := Loaders(self._rank)).close)
        patch(around(trainer, "_init_training_state", self._first_epoch_and_batch))
        patch(around(trainer, "_run_epoch", self._run_epoch))
        patch(after(trainer, "_maybe_log_save_evaluate", self._after_step))
        patch(around(trainer, "_finalize_training", self._finalize))
        patch(around(trainer.callback_handler, "on_train_begin", partial(self._begin, loaders)))
        patch(around(trainer.callback_handler, "on_epoch_begin", self._start_epoch))
        patch(after(trainer.callback_handler, "on_epoch_end", self._end_epoch))
        self._at_the_start = patch(ExitStack())
        if self._saved and not self._is_sharded():
            self._at_the_start.enter_context(
                changed(trainer, _load_from_checkpoint=nothing, _load_optimizer_and_scheduler=nothing)
            )

    def _is_sharded(self) -> bool:
        return self._trainer.is_deepspeed_enabled or self._trainer.is_fsdp_enabled

    def _first_epoch_and_batch(self, original: Callable[..., Any], steps: int, per_epoch: int, *others: Any) -> Any:
        """The Trainer takes them from the step, which for a stream holds only in its first pass."""
        self._updates_per_epoch = per_epoch if per_epoch != steps else None
        self._epoch, batches = original(steps, per_epoch, *others)
        if saved := self._saved:
            if len({self._updates_per_epoch, saved["updates_per_epoch"]} - {None}) > 1:
                raise UserError(
                    f"An epoch had {saved['updates_per_epoch']} steps, and now has {per_epoch}. Resume with the same "
                    "data, and with as many samples in a step over all ranks."
                )
            self._epoch, batches = saved["epoch"], saved["data"]["skipped"] + saved["data"]["batches"]
        return self._epoch, batches

    def _watch(self) -> TrainerAttributes:
        """From here on, what changes is saved."""
        trainer, rank = self._trainer, self._rank
        self._weights = OtherWeights(trainer.model)
        attributes = TrainerAttributes(rank, self._owners, self._data_owners, self._saved_by_the_trainer, _LEFT_OUT)
        position = State(self._position, lambda saved: vars(trainer.state).update(saved))
        self._replay = Replay(rank, trainer.model, attributes, position, self._parts)
        return attributes

    def _begin(self, loaders: Loaders, original: Callable[..., Any], *arguments: Any) -> Any:
        rank, trainer = self._rank, self._trainer
        if rank.has_begun:  # auto_find_batch_size tries again
            return original(*arguments)
        self._data = TrainingData(loaders, trainer, self._watch())
        trainer.control = original(*arguments)
        rank.register("training", State(self._rest, places_tensors=True), Scope.PER_RANK)
        self._patches.enter_context(self._replay.training(trainer.model_wrapped))
        if self._saved:
            self._restore(self._saved)
        if rank.saved:
            self._at_the_start.enter_context(changed(trainer.args, eval_on_start=False))
        rank.step = trainer.state.global_step
        rank.begin(trainer.state.max_steps, survivors_save=False)
        rank.steer({"default": trainer.optimizer}, [trainer.lr_scheduler])
        return trainer.control

    def _restore(self, saved: Mapping[str, Any]) -> None:
        rank, trainer, folder = self._rank, self._trainer, str(self._files.unpacked)
        self._at_the_start.close()
        self._is_between_epochs, self._seconds_before = saved["is_between_epochs"], saved["seconds"]
        handler, is_in_epoch = trainer.callback_handler, not self._is_between_epochs

        def start_epoch() -> None:
            type(handler).on_epoch_begin(handler, trainer.args, trainer.state, trainer.control)

        if not self._is_sharded():
            trainer._load_from_checkpoint(folder)  # for the hooks to see
        self._replay.repeat({"epoch": start_epoch}, is_in_epoch)
        if not self._is_sharded():
            trainer._load_from_checkpoint(folder)
            regroup([trainer.optimizer], trainer.model, saved["groups"])
            trainer._load_optimizer_and_scheduler(folder)
        trainer.state.log_history[:] = self._files.trainer_state().log_history
        self._weights.load_state_dict(saved["weights"])
        self._data.resume(rank.saved["training"]["data"], self._epoch if is_in_epoch else None)
        if is_in_epoch:
            self._in_resumed_epoch.enter_context(changed(trainer.args, ignore_data_skip=False))
        self._replay.finish()
        vars(trainer).update(saved["sums"])
        trainer._tr_loss.copy_(saved["loss"])
        self._in_resumed_epoch.enter_context(changed(trainer, _load_rng_state=nothing))
        if rank.has_same_ranks:
            set_random_state(rank.saved_value("random"))

    def _start_epoch(self, original: Callable[..., Any], *arguments: Any) -> Any:
        self._at_the_start.close()
        if not self._is_between_epochs:  # it goes on in one
            return self._trainer.control
        return self._replay.record("epoch", lambda: original(*arguments))

    def _run_epoch(self, original: Callable[..., None], *, train_dataloader: Any, **keywords: Any) -> None:
        self._epoch, self._is_between_epochs = keywords["epoch"], False
        self._start_time = keywords["start_time"] = keywords["start_time"] - self._seconds_before
        self._data.run_epoch(partial(original, **keywords), train_dataloader)

    def _end_epoch(self) -> None:
        self._in_resumed_epoch.close()
        self._data.end_epoch()
        self._epoch, self._is_between_epochs = self._epoch + 1, True

    def _after_step(self) -> None:
        """After the step's own logging, evaluation and checkpoint, and again after those of an epoch's end."""
        rank, state, control = self._rank, self._trainer.state, self._trainer.control
        rank.step = state.global_step
        rank.stopwatch.switch("compute")
        self._replay.lost.check()
        if control.should_training_stop:  # resumed from here, the Trainer would take one step too many
            return
        if self._is_between_epochs:
            rank.end_step(self._epoch)
        elif not (control.should_epoch_stop or float(state.epoch).is_integer()):  # or it saves after the epoch's hooks
            rank.end_step()

    def _finalize(self, original: Callable[..., Any], trial: Any, samples: int, start_time: float) -> Any:
        return original(trial, samples, start_time - self._seconds_before)

    def _take_the_end(self, output: TrainOutput) -> TrainOutput:
        """For a script that was interrupted after its training."""
        rank, trainer = self._rank, self._trainer
        trainer._load_from_checkpoint(str(self._files.unpacked))
        trainer.state = self._files.trainer_state()
        for line in trainer.state.log_history[-1:]:  # the file has rank 0's
            line.update({name: output.metrics[name] for name in line.keys() & output.metrics.keys()})
        if self._saved:
            self._watch()
            self._weights.load_state_dict(self._saved["weights"])
            self._replay.finish(is_strict=False)  # no hook has run
            self._replay.lost.close()
            if rank.has_same_ranks:
                set_random_state(rank.saved_value("random"))
        rank.begin(rank.step, survivors_save=False)
        rank.world.barrier()
        self._files.clear()
        rank.end_loop(save=False)
        return output

    def _rest(self) -> dict[str, Any]:
        trainer, buffers = self._trainer, dict(self._trainer.model.named_buffers())
        is_alone = self._rank.world.size == 1

        def is_in_files(name: str) -> bool:
            return name in self._files.weights and (is_alone or name not in buffers)

        return {
            "epoch": self._epoch,
            "is_between_epochs": self._is_between_epochs,
            "updates_per_epoch": self._updates_per_epoch,
            "data": self._data.state_dict(),
            "seconds": time.time() - self._start_time,
            "sums": {name: getattr(trainer, name) for name in _SUMS},
            "loss": trainer._tr_loss,
            "groups": groups_of([trainer.optimizer], trainer.model),
            "weights": {} if self._is_sharded() else self._weights.state_dict(is_in_files),
        }

    def _position(self) -> dict[str, Any]:
        return {"global_step": self._trainer.state.global_step, "epoch": self._trainer.state.epoch}

    def _owners(self) -> dict[str, Any]:
        own = (each for each in self._trainer.callback_handler.callbacks if not isinstance(each, ProgressCallback))
        return {MODEL: self._trainer.model, "trainer": self._trainer} | by_class(own)

    def _data_owners(self) -> dict[str, Any]:
        return {name: getattr(self._trainer, name) for name in ("train_dataset", "eval_dataset", "data_collator")}

    def _parts(self) -> dict[str, Any]:
        return {"optimizer": self._trainer.optimizer, "scheduler": self._trainer.lr_scheduler}

    def _saved_by_the_trainer(self) -> Iterator[Any]:
        trainer = self._trainer
        yield from (*trainer.model.modules(), trainer.model_wrapped, trainer.args, *self._parts().values())
        yield getattr(trainer.optimizer, "optimizer", None)
