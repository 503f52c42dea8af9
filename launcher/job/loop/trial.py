"""Tries a save and a little validation after the first step, so that neither fails for the first time hours in."""

import copy
from collections.abc import Mapping
from typing import Any

import torch

from launcher.core.nested import from_plain, map_tensors
from launcher.core.rank import Rank
from launcher.core.torch_internals import is_sharded
from launcher.errors import UserError
from launcher.job.callbacks import Callback
from launcher.job.job import Job
from launcher.job.loop.training import Training
from launcher.job.loop.validating import check_results
from launcher.job.objects.snapshot import Snapshot


def try_saving(rank: Rank, training: Training) -> None:
    with rank.stopwatch.phase("saving"):
        rank.checkpointer.try_out(rank.step)
    for callback in training.model.hooks.callbacks:
        kind = type(callback)
        if kind.state_dict is not Callback.state_dict and kind.load_state_dict is Callback.load_state_dict:
            rank.progress.remark(f"{kind.__name__} has no load_state_dict(), so a resume does not restore it.")


def try_validating_and_loading(rank: Rank, training: Training, expected: Mapping[str, str]) -> None:
    """Leaves the job as it was, to the bit. No callback is called."""
    job, validator = training.job, training.validator
    with rank.stopwatch.phase("validation"):
        saved = rank.registry.entries["model",].read(rank.world.device)
        weights = from_plain(map_tensors(_copy_of, saved), rank.world.device)
        snapshot = Snapshot(job)
        if validator.datasets and rank.config.validation.trial_batches and not _needs_a_callback(training):
            try:
                with copy.copy(training.model.modes).evaluating():  # it would remember what train() does now
                    results = validator.try_out(lambda: bool(rank.signals.received()), expected)
            except Exception as error:
                error.add_note("This was a trial validation after the first step. validation.trial_batches=0 skips it.")
                raise
            check_results(results, expected)
        snapshot.restore()
        _load_own_weights(job, weights)
        snapshot.restore()  # set_extra_state has bound copies, where a callback may hold the originals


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
