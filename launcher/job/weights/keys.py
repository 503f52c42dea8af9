"""Matches the keys of a file with a job's, whatever has wrapped either model."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from launcher.errors import UserError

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
