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
from launcher.config.sampling import Distribution, draw, read_distribution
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


Axis = list[Override] | Distribution


def parse_overrides(overrides: Overrides) -> list[Override]:
    if isinstance(overrides, Mapping):
        return [_from_value(key, value) for key, value in overrides.items()]
    return [_from_word(word) for word in ([overrides] if isinstance(overrides, str) else overrides)]


def parse_sweep(sweep: Sweep, samples: int | None = None) -> list[tuple[Override, ...]]:
    """The overrides of each run. With nothing to sweep, there is one run that has none."""
    items = sweep.items() if isinstance(sweep, Mapping) else [word.partition("=")[::2] for word in sweep]
    axes = {key.strip(): _axis(key, values, samples is not None) for key, values in items}
    if len(axes) < len(items):
        keys = [key.strip() for key, _ in items]
        raise UserError(f"--sweep {max(keys, key=keys.count)}: a key or a value is given twice. Keep one.")
    lists = {key: axis for key, axis in axes.items() if isinstance(axis, list)}
    if samples is not None:
        if len(lists) == len(axes):
            raise UserError(
                "--samples draws from distributions, and no --sweep has one. "
                "Add one such as --sweep 'lr=loguniform(1e-5,1e-2)', or drop --samples to run every combination."
            )
        return _sampled(axes, samples)
    if drawn := [key for key in axes if key not in lists]:
        raise UserError(f"--sweep {drawn[0]}: a distribution needs a number of runs. Add --samples N.")
    if (size := math.prod(map(len, lists.values()))) > MAX_SWEEP_RUNS:
        raise UserError(f"--sweep: that makes {size:,} runs, and the limit is {MAX_SWEEP_RUNS:,}. Sweep fewer values.")
    return list(itertools.product(*lists.values()))


def _axis(key: str, values: str | Sequence[Any], is_sampled: bool) -> Axis:
    if not isinstance(values, str):
        axis = [_from_value(key, value) for value in values]
    elif key and (distribution := read_distribution(key, values, is_sampled)):
        return distribution
    elif key and all(texts := _split(values)):
        axis = [_from_word(f"{key}={text}") for text in texts]
    else:
        raise UserError(f"--sweep {key}={values}: write KEY=A,B with no empty value, such as --sweep train.seed=1,2,3.")
    if not axis:
        raise UserError(f"--sweep {key}: there is no value to sweep. Give at least one.")
    if len({override.text for override in axis}) < len(axis):
        raise UserError(f"--sweep {key}: a key or a value is given twice. Keep one.")
    return axis


def _sampled(axes: dict[str, Axis], samples: int) -> list[tuple[Override, ...]]:
    """A list is drawn from too, by the index of its value."""
    if not 1 <= samples <= MAX_SWEEP_RUNS:
        raise UserError(f"--samples {samples}: give a number from 1 to {MAX_SWEEP_RUNS:,}.")
    drawn = [Distribution("randint", 0, len(axis) - 1) if isinstance(axis, list) else axis for axis in axes.values()]
    return [
        tuple(
            axis[int(value)] if isinstance(axis, list) else _from_value(key, value)
            for (key, axis), value in zip(axes.items(), point, strict=True)
        )
        for point in draw(drawn, samples)
    ]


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
