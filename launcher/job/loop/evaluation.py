"""A run that only validates: `launcher eval`."""

from contextlib import ExitStack
from typing import Any

from launcher.core.rank import RankSession
from launcher.errors import UserError
from launcher.job.callbacks import EarlyStopping
from launcher.job.job import Progress
from launcher.job.loop.validating import signals_to_heed_at_start, validate
from launcher.job.model.building import load_weights
from launcher.job.model.growth import regrow
from launcher.job.model.model import Model
from launcher.job.validation.validator import Validator
from launcher.job.weights.files import trained_weights
from launcher.job.weights.parts import WEIGHTS


class Evaluation:
    def __init__(self, session: RankSession, cleanup: ExitStack) -> None:
        self._session = session
        saved = session.load_checkpoint()
        self._model = model = Model(session)
        with session.world.first_goes_first():
            self._validator = Validator(model.job, session)
        if not self._validator.datasets:
            raise UserError(f"{session.config.job} has no val_data(), so there is nothing to evaluate. Add one.")
        model.start(self._validator.datasets_by_source(), cleanup, is_new=saved is None)
        if saved:
            self._restore(saved)
        # It has no training to end, and the result that it watches may be of another dataset.
        model.hooks.callbacks = [each for each in model.hooks.callbacks if not isinstance(each, EarlyStopping)]
        self.step = model.job.progress.step

    def run(self) -> bool:
        """Returns whether it has completed."""
        session, hooks = self._session, self._model.hooks
        hooks.train_start()
        session.begin(self.step, self._model.job.progress.total_steps, first_step_to_log=self.step)
        signals = signals_to_heed_at_start(session)
        results = validate(session, self._model, self._validator, signals, expected={}, is_left_over=True)
        if results is not None:
            session.log(self.step, results | hooks.logged, self._validator.previews)
        session.finish(self.step, results)
        if results is not None:
            hooks.train_end()
        return results is not None

    def _restore(self, saved: dict[str, Any]) -> None:
        session, job, hooks = self._session, self._model.job, self._model.hooks
        self._model.join_parts(saved, WEIGHTS)
        regrow(job, hooks, saved, job.train_data, session.config.train, session.world.device)
        load_weights(job, trained_weights(saved), session.run.checkpoint(saved["step"]))
        if "dataset" in saved:
            self._model.settings.load_state_dict(saved["dataset"])
        job.progress = Progress(*saved["progress"])
        # An evaluation may leave callbacks out, or bring others.
        names = [entry["name"] for entry in saved["config"]["callbacks"]]
        for entry, callback in zip(session.config.callbacks, hooks.callbacks, strict=True):
            if entry.name in names:
                index = names.index(entry.name)
                callback.load_state_dict(saved["callbacks"][index])
                names[index] = None
