"""For the Hugging Face Trainer: `trainer.add_callback(LauncherCallback(trainer))`."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import TrainerCallback, TrainerState
from transformers.trainer_utils import SaveStrategy, TrainOutput

from launcher.core.ddp_buckets import DdpBuckets
from launcher.core.registry import Scope, State
from launcher.core.script import ScriptRank
from launcher.integrations.wrapping import call_after

__all__ = ["LauncherCallback"]


class LauncherCallback(TrainerCallback):
    """Saves `train` when due and at every signal, resumes it, and reports its progress. Outside a run it does nothing.

    It takes the trainer because that looks for a checkpoint before it calls any callback.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._rank: ScriptRank | None = None
        self._output: TrainOutput | None = None
        self._epoch_has_ended = False
        self._patches = ExitStack()
        self._plain_train, self._trainer.train = self._trainer.train, self._train

    def on_train_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if self._rank:
            self._rank.step = state.global_step
            buckets = DdpBuckets({"model": self._trainer.model_wrapped})
            self._rank.register("buckets", buckets.state(), Scope.FIRST_RANK)
            self._rank.begin(state.max_steps, survivors_save=False)
            self._patches.enter_context(buckets.watching())
            self._rank.steer({"default": self._trainer.optimizer}, [self._trainer.lr_scheduler])

    def on_epoch_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        self._epoch_has_ended = True

    def on_prediction_step(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if self._rank and self._rank.has_begun:
            self._rank.stopwatch.switch("validation")
            self._rank.progress.tick()

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **others: Any) -> None:
        if self._rank and self._rank.has_begun:
            numbers = {name: value for name, value in logs.items() if isinstance(value, int | float) and name != "step"}
            self._rank.log_at(state.global_step, numbers)

    def _train(self, resume_from_checkpoint: Any = None, *arguments: Any, **keywords: Any) -> Any:
        self._rank = rank = ScriptRank.join("the Hugging Face Trainer")
        if rank is None:
            return self._plain_train(resume_from_checkpoint, *arguments, **keywords)
        if self not in self._trainer.callback_handler.callbacks:
            self._trainer.add_callback(self)
        files = State(lambda: self._files(rank), is_copy=True, parameters=self._trainer.model.parameters)
        rank.register("files", files, Scope.FIRST_RANK)
        rank.register("output", State(lambda: self._output and list(self._output)), Scope.REPLICATED)
        folder, output = self._unpack(rank)
        if output:
            return self._take_the_end(rank, folder, output)
        self._patches.callback(call_after(self._trainer, "_maybe_log_save_evaluate", lambda: self._after_step(rank)))
        try:
            self._output = self._plain_train(folder or resume_from_checkpoint, *arguments, **keywords)
            rank.step = self._trainer.state.global_step
            rank.end_loop()
        finally:
            self._patches.close()
            rank.leave_loop()
        return self._output

    def _after_step(self, rank: ScriptRank) -> None:
        """After the step's own logging, evaluation and checkpoint, and again after those of an epoch's end."""
        state, control = self._trainer.state, self._trainer.control
        is_between_epochs, self._epoch_has_ended = self._epoch_has_ended, False
        rank.step = state.global_step
        rank.stopwatch.switch("compute")
        if control.should_training_stop:  # resumed from here, the Trainer would take one step too many
            return
        if is_between_epochs:
            rank.end_step(round(state.epoch))
        elif not float(state.epoch).is_integer():  # or a resume would skip the evaluation at the epoch's end
            rank.end_step()

    def _take_the_end(self, rank: ScriptRank, folder: str | None, output: list[Any]) -> TrainOutput:
        """For a script that was interrupted after its training."""
        self._trainer._load_from_checkpoint(folder)
        self._trainer.state = TrainerState.load_from_json(f"{folder}/trainer_state.json")
        rank.begin(rank.step, survivors_save=False)
        rank.world.barrier()
        _clear_staging(rank)
        rank.end_loop(save=False)
        return TrainOutput(*output)

    def _files(self, rank: ScriptRank) -> dict[str, torch.Tensor]:
        """The Trainer writes its own folder, whose files then go into a checkpoint of the run."""
        trainer = self._trainer
        # The user's own checkpoints must not be rotated out. Ours must not be published, nor taken for their best.
        ours = {"output_dir": str(_staging(rank)), "push_to_hub": False, "save_strategy": SaveStrategy.NO}
        with _changed(trainer.args, **ours, save_only_model=False):
            trainer._save_checkpoint(trainer.model_wrapped, None)
        rank.world.barrier()
        files = _read_files(_staging(rank) / f"checkpoint-{rank.step}") if rank.world.is_first else {}
        _clear_staging(rank)
        return files

    def _unpack(self, rank: ScriptRank) -> tuple[str | None, list[Any] | None]:
        """The folder to resume from, and the training's result if it has ended."""
        _clear_staging(rank)
        if not (saved := rank.load()):
            return None, None
        folder = _staging(rank) / "resume"
        rank.world.from_first(lambda: _write_files(folder, saved["files"]))
        return str(folder), saved["output"]


def _staging(rank: ScriptRank) -> Path:
    return rank.run.checkpoints / "staging"


def _clear_staging(rank: ScriptRank) -> None:
    if rank.world.is_first:
        shutil.rmtree(_staging(rank), ignore_errors=True)


def _read_files(folder: Path) -> dict[str, torch.Tensor]:
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): torch.from_numpy(np.fromfile(path, np.uint8)) for path in paths}


def _write_files(folder: Path, files: Mapping[str, torch.Tensor]) -> None:
    for name, content in files.items():
        if not (path := (folder / name).resolve()).is_relative_to(folder.resolve()):
            raise ValueError(f"The checkpoint names a file outside its folder: {name}")
        path.parent.mkdir(parents=True, exist_ok=True)
        content.numpy().tofile(path)


@contextmanager
def _changed(arguments: Any, **values: Any) -> Iterator[None]:
    earlier = {name: getattr(arguments, name) for name in values}
    vars(arguments).update(values)
    try:
        yield
    finally:
        vars(arguments).update(earlier)
