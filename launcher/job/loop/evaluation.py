"""A run that only validates: `launcher eval`."""

from contextlib import ExitStack
from typing import Any

from launcher.core.nested import from_plain
from launcher.core.progress import BeatOnLog
from launcher.core.rank import Rank
from launcher.core.registry import Scope
from launcher.errors import UserError
from launcher.job.callbacks import EarlyStopping
from launcher.job.job import Progress
from launcher.job.loop.validating import signals_to_heed_at_start, validate
from launcher.job.model.building import load_weights
from launcher.job.model.growth import regrow
from launcher.job.model.model import Model
from launcher.job.validation.validator import Validator
from launcher.job.weights.files import WEIGHTS, trained_weights


class Evaluation:
    def __init__(self, rank: Rank, beat_on_log: BeatOnLog, cleanup: ExitStack) -> None:
        self._rank, self._beat_on_log = rank, beat_on_log
        saved = rank.load()
        self._model = model = Model(rank)
        with rank.world.first_goes_first():
            self._validator = Validator(model.job, rank)
        if not self._validator.datasets:
            raise UserError(f"{rank.config.job} has no val_data(), so there is nothing to evaluate. Add one.")
        model.start(self._validator.datasets_by_source(), cleanup, is_new=not saved)
        if saved:
            self._restore(saved)
        rank.saved = {}  # the rest of it belongs to the training
        # It has no training to end, and the result that it watches may be of another dataset.
        model.hooks.callbacks = [each for each in model.hooks.callbacks if not isinstance(each, EarlyStopping)]

    def run(self) -> bool:
        """Returns whether it has completed."""
        rank, hooks = self._rank, self._model.hooks
        hooks.train_start()
        rank.begin(self._model.job.progress.total_steps, survivors_save=False)
        self._beat_on_log.has_begun = True
        signals = signals_to_heed_at_start(rank)
        results = validate(rank, self._model, self._validator, signals, expected={}, is_left_over=True)
        if results is not None:
            rank.log_at(rank.step, results | hooks.logged)
            rank.write_lines(self._validator.previews)
        rank.finish(results)
        if results is not None:
            hooks.train_end()
        return results is not None

    def _restore(self, saved: dict[str, Any]) -> None:
        rank, job, hooks = self._rank, self._model.job, self._model.hooks
        rank.register("model", job, Scope.REPLICATED)  # which tells how to spread the shards
        if self._model.mesh:
            self._model.mesh.cut_checkpoint(saved, job)
        saved = from_plain(saved | rank.with_shards({key: saved[key] for key in WEIGHTS}), rank.world.device)
        regrow(job, hooks, saved, job.train_data, rank.config.train, rank.world.device)
        load_weights(job, trained_weights(saved), rank.run.checkpoint(saved["step"]))
        self._model.settings.load_state_dict(saved["dataset"])
        job.progress = Progress(*saved["progress"])
        # An evaluation may leave callbacks out, or bring others.
        names = [entry["name"] for entry in saved["config"]["callbacks"]]
        for entry, callback in zip(rank.config.callbacks, hooks.callbacks, strict=True):
            if entry.name in names:
                index = names.index(entry.name)
                callback.load_state_dict(saved["callbacks"][index])
                names[index] = None
