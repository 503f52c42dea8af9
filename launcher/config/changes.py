"""What a resume may change."""

from collections.abc import Callable

from launcher.config.schema import Config
from launcher.config.section import Key, dotted, leaves
from launcher.errors import UserError

_FIXED = (
    "job",
    "params",
    "optimizers",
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
_NEW_RUN = "To train these weights under other settings, submit a new run with train.init_from=RUN."


def changed_keys(old: Config, new: Config) -> dict[Key, tuple[object, object]]:
    before, after = (dict(leaves(config.model_dump(mode="json"))) for config in (old, new))
    return {key: (before.get(key), after.get(key)) for key in before | after if before.get(key) != after.get(key)}


def refuse_harmful_changes(old: Config, new: Config, may_change: Callable[[Key], bool]) -> None:
    """`may_change` frees the params that hold paths: for those, it is the data that must be the same."""
    spanning = [name for name, optimizer in old.optimizers.items() if optimizer.schedule.spans_the_run]
    for key, (before, after) in changed_keys(old, new).items():
        change = f"{dotted(key)} cannot change from {before!r} to {after!r} on resume"
        if not may_change(key) and (key[0] in _FIXED or dotted(key) in _FIXED):
            raise UserError(f"{change}: the checkpoint belongs to the old value. {_NEW_RUN}")
        if dotted(key) in _LENGTH and spanning:
            schedule = old.optimizers[spanning[0]].schedule.name
            raise UserError(f"{change}: the {schedule} schedule was laid out for the old length. {_NEW_RUN}")
