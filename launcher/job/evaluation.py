"""A validation as the job and its callbacks see it, the trial of one after the first step, and `launcher eval`."""

import copy
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any

import torch

from launcher.config.schema import Config
from launcher.core.nested import from_plain, map_tensors
from launcher.core.progress import BeatOnLog
from launcher.core.rank import Rank
from launcher.core.registry import Scope
from launcher.core.torch_internals import is_sharded
from launcher.errors import UserError, listed
from launcher.job.callbacks import Callback, EarlyStopping, result_named
from launcher.job.job import Job, Progress
from launcher.job.model.attributes import load_attributes
from launcher.job.model.building import load_weights
from launcher.job.model.model import Model
from launcher.job.training import Training
from launcher.job.validation.bookmark import Bookmark
from launcher.job.validation.undo import Undo
from launcher.job.validation.validator import Results, Validator
from launcher.job.weights.files import WEIGHTS, trained_weights
from launcher.runs.protocol import STOP_SIGNALS, TIME_LIMIT_WARNING

ALL_SIGNALS = frozenset(each.name for each in STOP_SIGNALS)
STOP_REQUESTS = ALL_SIGNALS - {TIME_LIMIT_WARNING.name}


def validate(
    rank: Rank,
    model: Model,
    validator: Validator,
    signals: frozenset[str],
    expected: Mapping[str, str],
    is_left_over: bool,
) -> Results | None:
    """None if one of the `signals` has cut it short. One that `is_left_over` goes on from where that happened."""
    with rank.stopwatch.phase("validation"):
        undo = Undo(model)
        model.hooks.validation_start()
        model.settings.check()
        try:
            with model.modes.evaluating():
                bookmark = Bookmark(rank, model, is_left_over)
                results = validator.validate(lambda: bool(rank.signals.received() & signals), bookmark)
            check_results(results, expected)
        except Exception:
            with suppress(Exception):
                model.hooks.validation_end({})  # so that callbacks put the trained weights back
            raise
        model.hooks.validation_end(results or {})
        if results is None:
            undo.restore()  # its hooks will run again
    return results


def signals_to_heed_at_start(rank: Rank) -> frozenset[str]:
    """A warning that came during start-up must not stop a validation, or the run might never get on."""
    is_warned = any(rank.world.gather(bool(rank.signals.received() - STOP_REQUESTS)))
    return STOP_REQUESTS if is_warned else ALL_SIGNALS


def expected_results(config: Config, callbacks: list[Callback]) -> dict[str, str]:
    """The results that the config names, each with the key that does."""
    named = [(config.checkpoint.best, "checkpoint.best")]
    named += [(optimizer.schedule.monitor, "schedule.monitor") for optimizer in config.optimizers.values()]
    named += [(each.metric, "early_stopping.metric") for each in callbacks if type(each) is EarlyStopping]
    return {name: key for name, key in named if name}


def check_results(results: Results | None, expected: Mapping[str, str]) -> None:
    if results is None:
        return
    for name, key in expected.items():
        result_named(name, results, key)


def try_saving(rank: Rank, training: Training) -> None:
    with rank.stopwatch.phase("saving"):
        rank.checkpointer.try_out(rank.step)


def try_validating_and_loading(rank: Rank, training: Training, expected: Mapping[str, str]) -> None:
    """Leaves the job and its callbacks as they were, to the bit. No callback is called."""
    job, validator = training.job, training.validator
    with rank.stopwatch.phase("validation"):
        saved = rank.registry.entries["model",].read(rank.world.device)
        weights = from_plain(map_tensors(_copy_of, saved), rank.world.device)
        undo = Undo(training.model)
        if validator.datasets and rank.config.validation.trial_batches and not _needs_a_callback(training):
            large = undo.digests_of_large_arrays()
            try:
                with copy.copy(training.model.modes).evaluating():  # it would remember what train() does now
                    results = validator.try_out(lambda: bool(rank.signals.received()), expected)
            except Exception as error:
                error.add_note("This was a trial validation after the first step. validation.trial_batches=0 skips it.")
                raise
            check_results(results, expected)
            if changed := [path for path, each in undo.digests_of_large_arrays().items() if each != large[path]]:
                raise UserError(
                    f"The trial validation has changed {listed(changed)}, which is too large to be put back. "
                    "Resume with validation.trial_batches=0."
                )
        undo.restore()
        _load_own_weights(job, weights)
        undo.restore()  # set_extra_state has bound copies, where a callback may hold the originals


def _copy_of(tensor: torch.Tensor, key: object) -> torch.Tensor:
    return tensor.detach().clone() if is_sharded(tensor) else tensor.detach().to("cpu", copy=True)


def _needs_a_callback(training: Training) -> bool:
    """One that acts at the start of a validation may prepare what the job then uses."""
    callbacks = training.model.hooks.users_callbacks
    return any(type(each).on_validation_start is not Callback.on_validation_start for each in callbacks)


def _load_own_weights(job: Job, weights: Mapping[str, Any]) -> None:
    try:
        job.load_state_dict(weights)
    except RuntimeError as error:
        raise UserError(
            "The job cannot load its own state_dict(), so it could not resume. A module with get_extra_state() "
            f"needs set_extra_state(), and one that leaves keys out must load without them.\n{error}"
        ) from None


class Evaluation:
    def __init__(self, rank: Rank, beat_on_log: BeatOnLog, cleanup: ExitStack) -> None:
        self._rank, self._beat_on_log = rank, beat_on_log
        saved = rank.load()
        self._model = model = Model(rank)
        with rank.world.first_goes_first():
            self._validator = Validator(model.job, rank, model.settings)
        if not self._validator.datasets:
            raise UserError(f"{rank.config.job} has no val_data(), so there is nothing to evaluate. Add one.")
        model.start(self._validator.datasets_by_source(), cleanup, is_new=not saved)
        model.rebuild(model.job.train_data)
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
        plain, device = saved, rank.world.device
        saved = from_plain(
            saved | {"attributes": None} | rank.with_shards({key: saved[key] for key in WEIGHTS}), device
        )
        load_weights(job, trained_weights(saved), rank.run.checkpoint(saved["step"]))
        load_attributes(self._model.attributes, plain)
        self._model.settings.load_state_dict(saved["dataset"])
        job.progress = Progress(*saved["progress"])
        # An evaluation may leave callbacks out, or bring others.
        names = [entry["name"] for entry in saved["config"]["callbacks"]]
        for entry, callback in zip(rank.config.callbacks, hooks.callbacks, strict=True):
            if entry.name in names:
                index = names.index(entry.name)
                callback.load_state_dict(saved["callbacks"][index])
                names[index] = None
