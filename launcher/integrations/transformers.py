"""For the Hugging Face Trainer: `trainer.add_callback(LauncherCallback(trainer))`."""

from typing import Any

import transformers
from transformers import TrainerCallback

from launcher.core.script import ScriptRank
from launcher.errors import UserError
from launcher.integrations.transformers_train import Training

__all__ = ["LauncherCallback"]


class LauncherCallback(TrainerCallback):
    """Saves `train` when due and at every signal, resumes it, and reports its progress. Outside a run it does nothing.

    It takes the trainer because that looks for a checkpoint before it calls any callback.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._rank: ScriptRank | None = None
        self._plain_train, self._trainer.train = self._trainer.train, self._train

    def on_prediction_step(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if self._rank and self._rank.has_begun:
            self._rank.stopwatch.switch("validation")
            self._rank.progress.tick()

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **others: Any) -> None:
        if self._rank and self._rank.has_begun:
            numbers = {name: value for name, value in logs.items() if isinstance(value, int | float) and name != "step"}
            self._rank.log_at(state.global_step, numbers)

    def _train(self, resume_from_checkpoint: Any = None, *arguments: Any, **keywords: Any) -> Any:
        def train(checkpoint: Any) -> Any:
            return self._plain_train(checkpoint or resume_from_checkpoint, *arguments, **keywords)

        self._rank = ScriptRank.join("the Hugging Face Trainer")
        if self._rank is None:
            return train(None)
        if not all(hasattr(self._trainer, name) for name in ("_run_epoch", "get_resumed_dataloader")):
            raise UserError(
                f"LauncherCallback cannot resume the Trainer of transformers {transformers.__version__} exactly. "
                "Install 5.27 or later."
            )
        if self not in self._trainer.callback_handler.callbacks:
            self._trainer.add_callback(self)
        return Training(self._rank, self._trainer).run(train)
