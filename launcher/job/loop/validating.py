"""A validation as the job and its callbacks see it, and what the config expects of its results."""

from collections.abc import Mapping
from contextlib import suppress

from launcher.config.schema import Config
from launcher.core.rank import Rank
from launcher.job.callbacks import Callback, EarlyStopping, result_named
from launcher.job.model.model import Model
from launcher.job.validation.bookmark import Bookmark
from launcher.job.validation.validator import Results, Validator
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
        model.hooks.validation_start()
        try:
            with model.modes.evaluating():
                bookmark = Bookmark(rank, model.job, model.hooks.users_callbacks, is_left_over)
                results = validator.validate(lambda: bool(rank.signals.received() & signals), bookmark)
            check_results(results, expected)
        except Exception:
            with suppress(Exception):
                model.hooks.validation_end({})  # so that callbacks put the trained weights back
            raise
        model.hooks.validation_end(results or {})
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
