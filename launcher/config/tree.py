"""A layer of settings, each value with the place where it was written."""

from __future__ import annotations

import copy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from launcher.config.section import Key, dotted
from launcher.errors import UserError


@dataclass(frozen=True)
class Origin:
    place: str  # as errors name it
    folder: Path  # what a relative path is relative to
    text: str | None = None  # a scalar as it was typed


@dataclass
class Tree:
    values: dict[str, Any] = field(default_factory=dict)
    origins: dict[Key, Origin] = field(default_factory=dict)

    def merged(self, *layers: Tree) -> Tree:
        """This tree under the given ones. Mappings are merged key by key; anything else is replaced."""
        result = Tree(copy.deepcopy(self.values), dict(self.origins))
        for layer in layers:
            _merge(result.values, layer, ())
            result.origins.update(layer.origins)
        return result

    def origin(self, key: Key) -> Origin:
        """Where `key`, or the nearest section around it, was written."""
        while key and key not in self.origins:
            key = key[:-1]
        return self.origins.get(key) or Origin("the config", Path.cwd())

    def error(self, key: Key, problem: str) -> UserError:
        return UserError(f"{self.origin(key).place}: {dotted(key)}: {problem}")

    def get(self, key: Key, default: Any = None) -> Any:
        value: Any = self.values
        try:
            for part in key:
                if isinstance(value, str):
                    return default
                value = value[part]
        except (KeyError, IndexError, TypeError):
            return default
        return value

    def put(self, key: Key, value: Any) -> None:
        section: Any = self.values
        for part in key[:-1]:
            section = section.setdefault(part, {}) if isinstance(section, dict) else section[part]
        section[key[-1]] = value


def _merge(lower: dict[str, Any], upper: Tree, key: Key) -> None:
    _drop_outdated_direction(key, lower, upper.get(key))
    for name, value in upper.get(key).items():
        old = lower.get(name)
        if isinstance(old, dict) and value is None and upper.origin((*key, name)).text == "":
            continue  # a section whose lines are all commented out
        if isinstance(old, dict) and isinstance(value, dict) and not _is_other_schedule((*key, name), old, value):
            _merge(old, upper, (*key, name))
        else:
            lower[name] = copy.deepcopy(value)


def _is_other_schedule(key: Key, old: dict[str, Any], new: dict[str, Any]) -> bool:
    """Whether the upper layer names another schedule, which then takes none of the old one's arguments."""
    is_schedule = len(key) == 3 and (key[0], key[2]) == ("optimizers", "schedule")
    return is_schedule and "name" in old and new.get("name", old["name"]) != old["name"]


def _drop_outdated_direction(key: Key, old: dict[str, Any], new: dict[str, Any]) -> None:
    """A layer that names another result does not inherit whether the old one was best when lowest or highest."""
    if key in (("checkpoint",), ("prune",)) or (key[:1], key[2:]) == (("optimizers",), ("schedule",)):
        for name, mode in (("best", "best_mode"), ("monitor", "mode"), ("key", "mode")):
            if name in old and new.get(name, old[name]) != old[name]:
                old.pop(mode, None)
