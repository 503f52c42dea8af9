"""What a sweep's runs are called, and which of them a larger `--samples` adds."""

import re
from collections.abc import Sequence
from pathlib import Path

from launcher.config.changes import changed_keys
from launcher.config.overrides import MAX_SWEEP_RUNS, Override
from launcher.config.schema import Config
from launcher.config.secrets import secrets_in, without_secrets
from launcher.config.section import dotted
from launcher.config.validation import absolute
from launcher.errors import UserError
from launcher.runs.directory import Run, is_sweep
from launcher.runs.finding import find_runs

_WHERE_IT_RUNS = ("resources", "slurm", "recovery", "loggers", "notify")


def run_paths(folder: Path, variants: Sequence[Sequence[Override]], is_sampled: bool) -> list[Path]:
    """The folder itself, or for a sweep one inside it for each run. Samples leave room for more."""
    if not variants[0]:
        return [folder]
    digits = len(str((MAX_SWEEP_RUNS if is_sampled else len(variants)) - 1))
    labels = ("_".join(map(_label, variant)) for variant in variants)
    return [folder / f"{index:0{digits}}-{plain(label)}" for index, label in enumerate(labels)]


def plain(text: str) -> str:
    """What is safe in a word of the shell, argparse and Hydra."""
    return re.sub(r"[^\w.+-]+", "-", text, flags=re.ASCII).strip("-.")[:80]


def _label(override: Override) -> str:
    name = override.key.rpartition(".")[2]
    return f"{name}_{without_secrets(override.text, secrets_in({name: override.text}).get((name,), ()))}"


def earlier_samples(run_dir: str | Path | None, samples: int | None) -> list[Run]:
    """The runs of the sweep that `--samples` adds to, if `--run-dir` names one."""
    if run_dir is None or samples is None or not is_sweep(folder := absolute(run_dir, Path.cwd()).resolve()):
        return []
    return find_runs(folder)


def refuse_other_sweep(earlier: Run, path: Path, config: Config) -> None:
    """Raises unless the command would have made that run, given the path and the config that it has for it."""
    if difference := _difference(earlier, path, config):
        raise UserError(
            f"--run-dir: {path.parent} holds another sweep: this command {difference}. "
            "To add samples, repeat that sweep's command with a larger --samples. Otherwise choose another --run-dir."
        )


def _difference(earlier: Run, path: Path, config: Config) -> str | None:
    if earlier.path != path:
        return f"would make {path.name} where it has {earlier.name}"
    if earlier.exists():
        for key in changed_keys(earlier.config(earlier.first_config), config):
            if key[0] not in _WHERE_IT_RUNS:
                return f"has another {dotted(key)} than {earlier.name}"
    return None
