"""Starts a run from the weights in train.init_from."""

from collections import Counter
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from launcher.core.parts import Empty
from launcher.errors import UserError
from launcher.job.names import listed
from launcher.job.weights.files import read_weights
from launcher.job.weights.keys import match_keys, shape_of

if TYPE_CHECKING:
    from launcher.job.sharding.mesh import Mesh

_SKIP = "To start a part afresh, name it in train.init_skip, as in ['head.*']."


def initialise(job: nn.Module, source: Path, skip: Sequence[str] = (), mesh: "Mesh | None" = None) -> str:
    """Loads the weights. Returns a line that names the keys which only one side has."""
    weights, line = weights_for(job, source, skip, mesh.empty if mesh else None)
    if mesh:
        own = job.state_dict()
        weights = {key: mesh.cut(value, own.get(key)) for key, value in weights.items()}
    job.load_state_dict(weights, strict=False)
    return line


def weights_for(
    job: nn.Module, source: Path, skip: Sequence[str], empty: Empty | None = None
) -> tuple[dict[str, Any], str]:
    """The file's weights under the job's keys. Raises if some were meant to load and would not."""
    weights, whole = read_weights(source, empty), job.state_dict(keep_vars=True)
    for pattern in skip:
        if not any(_is_named(key, [pattern]) for key in whole):
            raise UserError(f"train.init_skip: {pattern!r} matches none of the job's keys: {listed(list(whole))}.")
    own = {key: value for key, value in whole.items() if not _is_named(key, skip)}
    try:
        matches = match_keys(weights, own)
    except UserError as error:
        raise UserError(f"train.init_from: {source} can be loaded in two ways: {error}") from None
    if not matches:
        raise UserError(
            f"train.init_from: no key of {source} matches the job: it has {next(iter(weights))!r}, "
            f"the job has {next(iter(own), None)!r}. Rename its keys."
        )
    for key, theirs in matches.items():
        shape, wanted = shape_of(weights[theirs]), shape_of(own[key])
        if wanted is not None and shape != wanted and not key.endswith("_extra_state"):
            raise UserError(
                f"train.init_from: {key} is {list(shape or ())} in {source} but {list(wanted)} in the job. {_SKIP}"
            )
    loaded = {id(own[key]) for key in matches}  # a tied weight is loaded through any of its names
    missing = {key: value for key, value in own.items() if id(value) not in loaded}
    used = set(matches.values())
    unexpected = {key.removeprefix("module."): value for key, value in weights.items() if key not in used}
    if _look_renamed(missing, unexpected) or (len(missing) > len(matches) and len(unexpected) > len(matches)):
        raise UserError(
            f"train.init_from: the job's {listed(list(missing))} would stay random, while {source} has "
            f"{listed(list(unexpected))} left over. Rename those in the file. {_SKIP}"
        )
    # A module's own loading hook may know what to do with a key that is left over.
    passed_on = {key: value for key, value in unexpected.items() if key not in whole}
    return passed_on | {key: weights[theirs] for key, theirs in matches.items()}, (
        f"Started from the weights in {source}. Missing keys: {listed(list(missing)) or 'none'}. "
        f"Unexpected keys: {listed(list(unexpected)) or 'none'}."
    )


def _is_named(key: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(key, pattern) or key.startswith(f"{pattern}.") for pattern in patterns)


def _look_renamed(missing: Mapping[str, Any], unexpected: Mapping[str, Any]) -> bool:
    """Whether most of one side has the shapes of the other. A vector, or one layer among others, may be chance."""
    wanted, left_over = (Counter(filter(None, map(shape_of, side.values()))) for side in (missing, unexpected))
    pairs = wanted & left_over
    if pairs.total() == 1 and len(next(iter(pairs))) == 1:
        return False
    return 2 * pairs.total() > left_over.total() or 2 * pairs.total() > max(wanted.total(), 4)
