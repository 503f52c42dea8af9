"""Stacks the config's layers: files, the cluster profile, overrides, flags."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher.config.files import load_cluster
from launcher.config.overrides import Override
from launcher.config.schema import Config
from launcher.config.tree import Origin, Tree
from launcher.config.validation import absolute, validate, yes_or_no

_SCHEDULE_NAME = re.compile(r"optimizers\.[^.]+\.schedule\.name")
_DIRECTION = re.compile(r"checkpoint\.best_mode|prune\.mode|optimizers\.[^.]+\.schedule\.mode")
_RELATIVE_STORE = re.compile(r"(?!databricks$)(sqlite:///|file:)?([^/:][^:]*)")


@dataclass(frozen=True)
class Flags:
    """The resource flags. None means not given."""

    nodes: int | str | None = None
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


def stack(base: Tree, overrides: Sequence[Override], flags: Flags, is_new: bool, default_cluster: str | None) -> Tree:
    """Merges the profile, overrides and flags over `base`: a config file, or the config that a run last used."""
    # A schedule's name goes first, since it drops the arguments that came before it.
    overrides = sorted(overrides, key=lambda each: not _SCHEDULE_NAME.fullmatch(each.key))
    # A direction goes last, since the name of another result drops it.
    layers = [each.layer for each in sorted(overrides, key=lambda each: bool(_DIRECTION.fullmatch(each.key)))]
    was_local = _is_local(base)
    local = flags.local or (not flags.ask_for_slurm and _is_local(base.merged(*layers)))
    # The default profile is for new SLURM runs; one that has been on SLURM keeps the settings that it had.
    is_new_to_slurm = not local and (is_new or was_local)
    if cluster := flags.cluster or (default_cluster if is_new_to_slurm else None):
        layers.insert(0, load_cluster(cluster))
    if local and not was_local:
        # What a run has had on a cluster says nothing about this machine.
        here = {"nodes": 1} if is_new else {"nodes": 1, "gpus": None, "procs": None}
        layers.insert(0, Tree({"resources": here}))
    return base.merged(*layers, _flag_layer(flags, local))


def _is_local(tree: Tree) -> bool:
    return yes_or_no(tree.get(("resources", "local"))) is True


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


def resolve(tree: Tree, runs: Path) -> Config:
    """Checks all but `params`, and makes the files that the config names absolute. Runs are named under `runs`."""
    keys: list[tuple[str | int, ...]] = [("job",)]
    if isinstance(callbacks := tree.get(("callbacks",)), list):
        keys += [("callbacks", index, "name") for index in range(len(callbacks))]
    keys += [("loggers", index, "name") for index in range(_spell_loggers_out(tree))]
    if isinstance(optimizers := tree.get(("optimizers",)), dict):
        keys += [("optimizers", group, *rest) for group in optimizers for rest in (("name",), ("schedule", "name"))]
    for key in keys:
        if isinstance(spec := tree.get(key), str) and ".py:" in spec:
            file, _, name = spec.rpartition(":")
            tree.put(key, f"{absolute(file, tree.origin(key).folder)}:{name}")
    source = tree.get(key := ("train", "init_from"))
    if isinstance(source, str) and not absolute(source, tree.origin(key).folder).exists() and (runs / source).is_dir():
        tree.put(key, str((runs / source).absolute()))
    _keep_options_as_typed(tree)
    config = validate(Config, tree)
    if config.job and config.command:
        raise tree.error(("command",), "a run has a job or a command. Start a command with `launcher run`.")
    if not (config.job or config.command):
        raise tree.error(("job",), "this key is required. Add it.")
    return config


def _spell_loggers_out(tree: Tree) -> int:
    """`wandb` stands for `{name: wandb}`, and a store's path is relative to where it is written. Returns how many."""
    if isinstance(tree.get(("loggers",)), str):
        tree.put(("loggers",), [tree.get(("loggers",))])
    if not isinstance(loggers := tree.get(("loggers",)), list):
        return 0
    loggers[:] = [{"name": entry} if isinstance(entry, str) else entry for entry in loggers]
    for index in range(len(loggers)):
        uri = tree.get(key := ("loggers", index, "tracking_uri"))
        if tree.get(("loggers", index, "name")) == "mlflow" and (match := _RELATIVE_STORE.fullmatch(str(uri or ""))):
            tree.put(key, f"{match[1] or ''}{absolute(match[2], tree.origin(key).folder)}")
    return len(loggers)


def _keep_options_as_typed(tree: Tree) -> None:
    """Puts the typed text back into sbatch's and srun's options, since YAML reads `007` as 7."""
    for program in ("sbatch", "srun"):
        options = tree.get(("slurm", program))
        for name, value in options.items() if isinstance(options, dict) else ():
            text = tree.origin(("slurm", program, name)).text
            if text and (type(value) is float or (type(value) is int and text != str(value))):
                options[name] = text
