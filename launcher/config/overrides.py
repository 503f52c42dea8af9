"""Parses overrides and sweeps, as typed on the command line or as a script's mappings."""

import itertools
import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from launcher.config.reading import read_override
from launcher.config.section import leaves
from launcher.config.tree import Origin, Tree
from launcher.errors import UserError

MAX_SWEEP_RUNS = 10_000

Overrides = Mapping[str, Any] | Sequence[str]
Sweep = Mapping[str, Sequence[Any]] | Sequence[str]


class Override(NamedTuple):
    key: str  # dotted
    text: str  # the value, as a run's name shows it
    layer: Tree


def parse_overrides(overrides: Overrides) -> list[Override]:
    if isinstance(overrides, Mapping):
        return [_from_value(key, value) for key, value in overrides.items()]
    return [_from_word(word) for word in ([overrides] if isinstance(overrides, str) else overrides)]


def parse_sweep(sweep: Sweep) -> list[tuple[Override, ...]]:
    """The overrides of each run. With nothing to sweep, there is one run that has none."""
    if isinstance(sweep, Mapping):
        axes = [(key, [_from_value(key, value) for value in values]) for key, values in sweep.items()]
    else:
        axes = [_axis_from_word(word) for word in sweep]
    keys = [key for key, _ in axes]
    for key, axis in axes:
        if not axis:
            raise UserError(f"--sweep {key}: there is no value to sweep. Give at least one.")
        if keys.count(key) > 1 or len({override.text for override in axis}) < len(axis):
            raise UserError(f"--sweep {key}: a key or a value is given twice. Keep one.")
    if (size := math.prod(len(axis) for _, axis in axes)) > MAX_SWEEP_RUNS:
        raise UserError(f"--sweep: that makes {size:,} runs, and the limit is {MAX_SWEEP_RUNS:,}. Sweep fewer values.")
    return list(itertools.product(*(axis for _, axis in axes)))


def _from_word(word: str) -> Override:
    key, _, text = word.partition("=")
    return Override(key.strip(), text, read_override(word))


def _from_value(name: str, value: Any) -> Override:
    key = tuple(name.strip().split("."))
    if not all(key):
        raise UserError(f"{name!r} is not a config key. Write one such as train.steps.")
    try:
        text = json.dumps(value, default=_as_json, ensure_ascii=False)
    except TypeError:
        raise UserError(f"{name}: {value!r:.80} is not a config value. Give text, numbers, lists or dicts.") from None
    plain = json.loads(text)
    layer = Tree(origins={key[:length]: Origin("the overrides", Path.cwd()) for length in range(1, len(key) + 1)})
    layer.put(key, plain)
    for leaf, item in leaves(plain, key):
        layer.origins[leaf] = Origin("the overrides", Path.cwd(), json.dumps(item))
    return Override(name, text, layer)


def _as_json(value: Any) -> Any:
    return dict(value) if isinstance(value, Mapping) else os.fspath(value)


def _axis_from_word(word: str) -> tuple[str, list[Override]]:
    key, _, text = word.partition("=")
    values = _split(text)
    if not key or not all(values):
        raise UserError(f"--sweep {word}: write KEY=A,B with no empty value, such as --sweep train.seed=1,2,3.")
    return key, [_from_word(f"{key}={value}") for value in values]


def _split(text: str) -> list[str]:
    """Splits at commas, but not at those inside brackets or quotes."""
    values, depth = [""], 0
    for token in re.findall(r""""(?:\\.|[^"\\])*"|'[^']*'|.""", text, re.DOTALL):
        depth += (token in ("[", "{")) - (token in ("]", "}"))
        if token == "," and depth == 0:
            values.append("")
        else:
            values[-1] += token
    return [value.strip() for value in values]
