"""A run's settings as one flat mapping, so that runs can be set side by side."""

import functools
import json
import re
import shlex
from collections.abc import Sequence

from launcher.actions.running import JOB_SECTIONS
from launcher.config.placeholders import names_in
from launcher.config.schema import Config
from launcher.config.section import dotted, leaves
from launcher.runs.files import Record, flat

_WHERE_IT_RUNS = ("resources.local", "resources.pack", "resources.runs_per_gpu", "slurm.", "train.workers")
_HOW_IT_IS_WATCHED = ("recovery.", "loggers.", "notify.", "prune.")
_OPTION = re.compile(r"--?([A-Za-z][^=\s]*)(?:=(.*))?|\+*([A-Za-z_][\w./-]*)=(.*)", re.DOTALL)
_NUMBER = re.compile(r"-?(0|[1-9]\d{0,17})(\.\d+)?([eE][+-]?\d{1,2})?")


def settings_of(config: Record) -> Record:
    """By dotted key. A command's options count as settings, under their own names."""
    settings = _defaults() | dict(flat(config | {"command": None}, splits_lists=True))
    if not (command := config.get("command")):
        return settings
    own = {key: value for key, value in command.items() if key not in ("words", "values")}
    swept = command.get("values", {})
    options = {
        name: text for name, text in _options(command["words"]).items() if not swept.keys() & set(names_in(text))
    }
    typed = {name: json.loads(text) if _NUMBER.fullmatch(text) else text for name, text in (options | swept).items()}
    ours = {key: value for key, value in settings.items() if key.partition(".")[0] not in JOB_SECTIONS}
    return ours | dict(flat(own, "command.")) | typed


def differing(all_settings: Sequence[Record]) -> list[str]:
    """Those of the job or the script come before launcher's own."""
    own = tuple(f"{section}." for section in Config.model_fields if section not in JOB_SECTIONS)
    found = dict.fromkeys(key for settings in all_settings for key in settings)
    keys = sorted(found, key=lambda key: key.startswith(own))
    return [key for key in keys if any(settings.get(key) != all_settings[0].get(key) for settings in all_settings)]


def is_seed(key: str) -> bool:
    return bool(re.search(r"(^|[._-])seed$", key))


def shapes_results(key: str) -> bool:
    return not key.startswith(_WHERE_IT_RUNS + _HOW_IT_IS_WATCHED)


@functools.cache
def _defaults() -> Record:
    """Newer keys are stored only when they are set."""
    return {dotted(key): value for key, value in leaves(Config()) if key[0] != "optimizers" and value is not None}


def _options(words: Sequence[str]) -> dict[str, str]:
    """`--lr 0.1`, `--lr=0.1` and `lr=0.1` all give `lr`. The other words are the `command`."""
    found: dict[str, list[str]] = {"command": []}
    name = "command"
    for word in words:
        if not (match := _OPTION.fullmatch(word)):
            found[name].append(word)
            name = "command" if is_seed(name) else name  # or runs on other data would pass for other seeds
            continue
        name, value = (match[1], match[2]) if match[1] else (match[3], match[4])
        found.setdefault(name, [])
        if value is not None:
            found[name].append(value)
            name = "command"
    return {name: values[0] if len(values) == 1 else shlex.join(values) or "true" for name, values in found.items()}
