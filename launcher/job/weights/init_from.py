"""Starts a run from the weights in train.init_from."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from launcher.core.checkpoints import Empty
from launcher.errors import UserError, listed
from launcher.job.weights.files import read_weights

if TYPE_CHECKING:
    from launcher.job.model.mesh import Mesh

_SKIP = "To start a part afresh, name it in train.init_skip, as in ['head.*']."

# DDP and DataParallel, torch.compile, activation checkpointing, FSDP, and peft, at any depth.
_WRAPPERS = re.compile(
    r"(?<![^.])(module|_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module|base_model\.model|base_layer"
    r"|modules_to_save|default)\."
)
_OLD_NAMES = {  # of BERT's first files, and of torch's first weight_norm
    "LayerNorm.gamma": "LayerNorm.weight",
    "LayerNorm.beta": "LayerNorm.bias",
    "weight_g": "parametrizations.weight.original0",
    "weight_v": "parametrizations.weight.original1",
}
_MAX_PREFIX_DEPTH = 5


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
    """The file's weights under the job's keys. Raises for a key that it lacks, unless that is to be skipped."""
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
    if not_found := _not_found(job, missing, matches):
        left_over = (
            f" It has {listed(list(unexpected))} left over: rename those if they are meant." if unexpected else ""
        )
        raise UserError(
            f"train.init_from: the job's {listed(not_found)} would stay random, as {source} has no such keys."
            f"{left_over} {_SKIP}"
        )
    # A module's own loading hook may know what to do with a key that is left over.
    passed_on = {key: value for key, value in unexpected.items() if key not in whole}
    return passed_on | {key: weights[theirs] for key, theirs in matches.items()}, (
        f"Started from the weights in {source}. Missing keys: {listed(list(missing)) or 'none'}. "
        f"Unexpected keys: {listed(list(unexpected)) or 'none'}."
    )


def _is_named(key: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(key, pattern) or key.startswith(f"{pattern}.") for pattern in patterns)


def _not_found(job: nn.Module, missing: Collection[str], found: Collection[str]) -> list[str]:
    """A peft model's base and its adapter are saved apart, so a file need hold only one of them."""
    adapters = tuple(
        f"{path}.{name}." for path, module in job.named_modules() for name in getattr(module, "adapter_layer_names", ())
    )
    if not any(key.startswith(adapters) for key in found):
        return [key for key in missing if not key.startswith(adapters)]
    is_an_adapter = all(key.startswith(adapters) or ".modules_to_save." in key for key in found)
    return [key for key in missing if key.startswith(adapters) or not is_an_adapter]


def match_keys(weights: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, str]:
    """For each of the job's `own` keys that has one, the key in `weights`."""
    theirs, ours = _unwrapped(weights), _unwrapped(own)
    matches = {ours[name]: theirs[name] for name in ours if name in theirs}
    matches |= {key: key for key in own if key in weights}
    if len(matches) in (len(weights), len(own)):
        return matches
    their_shapes = {name: shape_of(weights[key]) for name, key in theirs.items()}
    our_shapes = {name: shape_of(own[key]) for name, key in ours.items()}
    if prefixes := _best_prefixes(their_shapes, our_shapes, more_than=len(matches)):
        old, new = prefixes
        renamed = {new + name.removeprefix(old): key for name, key in theirs.items() if name.startswith(old)}
        moved = {ours[name]: key for name, key in renamed.items() if name in ours}
        if not moved.keys() & matches.keys():  # a part whose names match is not the one that was renamed
            matches |= moved
    return matches


def shape_of(value: Any) -> tuple[int, ...] | None:
    """None for extra state, and for a lazy parameter, which takes any shape."""
    return tuple(value.shape) if isinstance(value, Tensor) and not nn.parameter.is_lazy(value) else None


def _unwrapped(keys: Iterable[str]) -> dict[str, str]:
    plain = {}
    for key in keys:
        name = _WRAPPERS.sub("", key)
        for old, new in _OLD_NAMES.items():
            name = name.removesuffix(old) + new if name.endswith(old) else name
        plain[key if name in plain else name] = key
    return plain


def _best_prefixes(theirs: Mapping[str, Any], ours: Mapping[str, Any], more_than: int) -> tuple[str, str] | None:
    """The file's prefix and the job's under which the most keys match, if that is most of one side."""
    homes = defaultdict(list)
    for name in ours:
        for prefix, rest in _splits(name):
            homes[rest].append(prefix)
    named: Counter[tuple[str, str]] = Counter()
    fitting: Counter[tuple[str, str]] = Counter()
    for name, shape in theirs.items():
        for old, rest in _splits(name):
            for new in homes.get(rest, ()):
                named[old, new] += 1
                fitting[old, new] += ours[new + rest] in (shape, None)
    most = max(named.values(), default=0)
    if most <= more_than or 2 * most <= min(len(theirs), len(ours)):
        return None
    candidates = sorted(
        (pair for pair in named if named[pair] == most), key=lambda pair: (-fitting[pair], len(pair[0]))
    )
    best, *others = (pair for pair in candidates if fitting[pair] == fitting[candidates[0]])
    for old, new in others:
        if not (old.startswith(best[0]) and old.removeprefix(best[0]) == new.removeprefix(best[1])):
            raise UserError(
                f"its '{best[0]}*' fits the job's '{best[1]}*', and its '{old}*' fits '{new}*' as well. "
                "Name the parts that are not to be loaded in train.init_skip, or save the one that is meant by itself."
            )
    return best


def _splits(name: str) -> Iterator[tuple[str, str]]:
    parts = name.split(".")
    for depth in range(min(len(parts), _MAX_PREFIX_DEPTH + 1)):
        yield "".join(f"{part}." for part in parts[:depth]), ".".join(parts[depth:])
