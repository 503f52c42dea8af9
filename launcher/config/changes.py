"""What a resume may change."""

from collections.abc import Callable

from launcher.config.schema import RATE_ARGUMENTS, STEERABLE, Config, Optimizer
from launcher.config.section import Key, dotted, leaves
from launcher.errors import UserError

_FIXED = (
    "job",
    "params",
    "callbacks",
    "scaling",
    "train.batch_size",
    "train.seed",
    "train.order",
    "train.drop_last",
    "train.init_from",
    "validation.only",
)
_LENGTH = ("train.steps", "train.epochs")
_BELONGS = "the checkpoint belongs to the old value"
_NEW_RUN = "To train these weights under other settings, submit a new run with train.init_from=RUN."


def changed_keys(old: Config, new: Config) -> dict[Key, tuple[object, object]]:
    before, after = (dict(leaves(config.model_dump(mode="json"))) for config in (old, new))
    return {key: (before.get(key), after.get(key)) for key in before | after if before.get(key) != after.get(key)}


def refuse_harmful_changes(old: Config, new: Config, may_change: Callable[[Key], bool]) -> None:
    """Raises for a change that the checkpoint would not fit. `may_change` frees changeable params and moved paths."""
    for key, (before, after) in changed_keys(old, new).items():
        if not may_change(key) and (objection := _objection(key, old, new)):
            raise UserError(f"{dotted(key)} cannot change from {before!r} to {after!r} on resume: {objection}")


def _objection(key: Key, old: Config, new: Config) -> str | None:
    if key[0] == "optimizers":
        if (group := str(key[1])) not in old.optimizers:
            return f"the run has no such group. Choose from: {', '.join(old.optimizers)}."
        return _objection_to_optimizer(key[2:], old.optimizers[group], new.optimizers[group])
    if key[0] == "params":
        return f"the job does not list it in changeable_params. {_NEW_RUN}"
    if key[0] in _FIXED or dotted(key) in _FIXED:
        return f"{_BELONGS}. {_NEW_RUN}"
    if dotted(key) in _LENGTH:
        for schedule in (optimizer.schedule for optimizer in old.optimizers.values()):
            if schedule.spans_the_run and schedule.name != "wsd":
                return f"the {schedule.name} schedule was laid out for the old length. {_NEW_RUN}"
    return None


def _objection_to_optimizer(key: Key, old: Optimizer, new: Optimizer) -> str | None:
    if key[0] == "schedule":
        is_a_new_decay = old.schedule.name in ("constant", "wsd") and new.schedule.name == "wsd"
        if is_a_new_decay or (key[1] in RATE_ARGUMENTS and old.schedule.name == new.schedule.name):
            return None
        return f"the steps so far have followed the old schedule. {_NEW_RUN}"
    if key[0] not in STEERABLE:
        return f"{_BELONGS}. These can: {', '.join(STEERABLE)}. {_NEW_RUN}"
    if key[0] == "lr" and (own := sorted(new.schedule.arguments.keys() & {"base_lr", "max_lr"})):
        return f"this schedule does not use it. Change schedule.{own[0]} instead."
    return None
