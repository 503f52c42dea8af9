"""Stacks the config's layers: files, the cluster profile, overrides, flags."""

import itertools
import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher.config.files import load_cluster
from launcher.config.schema import Config
from launcher.config.tree import Origin, Tree, read_override
from launcher.config.validation import absolute, validate, yes_or_no
from launcher.errors import UserError
from launcher.runs.directory import RUNS

MAX_SWEEP_RUNS = 10_000


@dataclass(frozen=True)
class Flags:
    """The resource flags. None means not given."""

    nodes: int | None = None
    gpus: int | None = None
    procs: int | None = None
    local: bool = False
    cluster: str | Path | None = None
    partition: str | None = None
    time: str | int | None = None

    @property
    def ask_for_slurm(self) -> bool:
        return not self.local and any(
            value is not None for value in (self.nodes, self.cluster, self.partition, self.time)
        )


def stack(base: Tree, overrides: Sequence[str], flags: Flags, is_new: bool) -> Tree:
    """`base` is a config file's tree, or for a run that exists, the config that it last used."""
    # A schedule's name goes first, since it drops the arguments that came before it.
    layers = [read_override(word) for word in sorted(overrides, key=lambda word: ".schedule.name=" not in word)]
    was_local = yes_or_no(base.get(("resources", "local"))) is True
    local = flags.local or (
        not flags.ask_for_slurm and yes_or_no(base.merged(*layers).get(("resources", "local"))) is True
    )
    # The default profile is for new SLURM runs; one that has been on SLURM keeps the settings that it had.
    default = os.environ.get("LAUNCHER_CLUSTER") if not local and (is_new or was_local) else None
    if cluster := flags.cluster or default:
        layers.insert(0, load_cluster(cluster))
    # What a run has had on a cluster says nothing about this machine.
    here = {"nodes": 1} if is_new else {"nodes": 1, "gpus": None, "procs": None}
    moved = Tree({"resources": here} if local and not was_local else {})
    return base.merged(moved, *layers, _flag_layer(flags, local))


def _flag_layer(flags: Flags, local: bool) -> Tree:
    resources: dict[str, Any] = {"local": local}
    if flags.gpus is not None or flags.procs is not None:
        resources |= {"gpus": flags.gpus, "procs": flags.procs}  # one replaces the other
    if flags.nodes is not None:
        resources["nodes"] = flags.nodes
    slurm = {name: value for name in ("partition", "time") if (value := getattr(flags, name)) is not None}
    tree = Tree({"resources": resources, **({"slurm": slurm} if slurm else {})})
    for section, names in tree.values.items():
        tree.origins |= {(section, name): Origin(f"--{name}", Path.cwd()) for name in names}
    tree.origins["resources",] = Origin("the command line", Path.cwd())
    return tree


def resolve(tree: Tree) -> Config:
    """Checks all but `params`, and makes the files that the config names absolute."""
    keys: list[tuple[str | int, ...]] = [("job",)]
    if isinstance(callbacks := tree.get(("callbacks",)), list):
        keys += [("callbacks", index, "name") for index in range(len(callbacks))]
    if isinstance(optimizers := tree.get(("optimizers",)), dict):
        keys += [("optimizers", group, *rest) for group in optimizers for rest in (("name",), ("schedule", "name"))]
    for key in keys:
        if isinstance(spec := tree.get(key), str) and ".py:" in spec:
            file, _, name = spec.rpartition(":")
            tree.put(key, f"{absolute(file, tree.origin(key).folder)}:{name}")
    if (
        isinstance(source := tree.get(key := ("train", "init_from")), str)
        and not absolute(source, tree.origin(key).folder).exists()
    ):
        tree.put(key, str((RUNS / source).absolute()) if (RUNS / source).is_dir() else source)
    return validate(Config, tree)


def stored(config: Config, place: Path) -> Tree:
    return Tree(config.model_dump(mode="json"), {(): Origin(str(place), Path.cwd())})


def override_words(overrides: Mapping[str, Any] | Sequence[str]) -> list[str]:
    """Scripts may give a mapping of dotted keys to values."""
    if isinstance(overrides, str):
        return [overrides]
    if isinstance(overrides, Mapping):
        return [f"{key}={_as_yaml(value)}" for key, value in overrides.items()]
    return list(overrides)


def _as_yaml(value: Any) -> str:
    """JSON is YAML, but for infinity and a few characters that YAML wants escaped."""
    if isinstance(value, float) and not math.isfinite(value):
        return str(value).replace("inf", ".inf").replace("nan", ".nan")
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_as_yaml, value))}]"
    if isinstance(value, Mapping):
        return f"{{{', '.join(f'{_as_yaml(key)}: {_as_yaml(item)}' for key, item in value.items())}}}"
    text = json.dumps(value, default=os.fspath, ensure_ascii=False)
    return "".join(char if char.isprintable() else f"\\U{ord(char):08x}" for char in text)


def combinations(sweeps: Sequence[str]) -> list[tuple[str, ...]]:
    """Each run's overrides, from `KEY=A,B` words. A comma inside brackets or quotes does not split."""
    axes: dict[str, list[str]] = {}
    for word in sweeps:
        key, _, text = word.partition("=")
        values = _split(text)
        if not key or not all(values):
            raise UserError(f"--sweep {word}: write KEY=A,B with no empty value, such as --sweep train.seed=1,2,3.")
        if key in axes or len(set(values)) < len(values):
            raise UserError(f"--sweep {key}: a key or a value is given twice. Keep one.")
        axes[key] = [f"{key}={value}" for value in values]
    if (size := math.prod(map(len, axes.values()))) > MAX_SWEEP_RUNS:
        raise UserError(f"--sweep: that makes {size:,} runs, and the limit is {MAX_SWEEP_RUNS:,}. Sweep fewer values.")
    return list(itertools.product(*axes.values()))


def _split(text: str) -> list[str]:
    values, depth = [""], 0
    for token in re.findall(r""""(?:\\.|[^"\\])*"|'[^']*'|.""", text, re.DOTALL):
        depth += (token in ("[", "{")) - (token in ("]", "}"))
        if token == "," and depth == 0:
            values.append("")
        else:
            values[-1] += token
    return [value.strip() for value in values]
