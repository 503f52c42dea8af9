"""Builds the classes that a config names, and words their objections as errors in the config."""

import inspect
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from launcher.config.validation import yes_or_no
from launcher.errors import UserError, suggestion
from launcher.job.importing import import_class

# An annotation that names only these takes no text.
_NUMERIC = {"int", "float", "bool", "Tensor"}
_NEUTRAL = {"None", "Optional", "Union", "list", "List", "tuple", "Tuple", "Iterable", "Sequence", "class"}


class SettingError(UserError):
    """`key` is relative to the config section at fault, so that the caller can add the file and line."""

    def __init__(self, key: tuple[str, ...], problem: str) -> None:
        super().__init__(f"{'.'.join(key)}: {problem}")
        self.key, self.problem = key, problem


def find_class(name: str, known: Mapping[str, Any], base: type, key: tuple[str, ...], code: Path | None) -> Any:
    """By its short name in `known`, or by its import path."""
    if name in known:
        return known[name]
    if "." not in name and ":" not in name:
        raise SettingError(key, f"{name!r} is unknown. {suggestion(name, known)} An import path works too.")
    try:
        return import_class(name, base, code)
    except UserError as error:
        raise SettingError(key, str(error)) from None


def construct(kind: type, key: tuple[str, ...], /, *positional: Any, **arguments: Any) -> Any:
    accepted = inspect.signature(kind).parameters
    unknown = sorted(arguments.keys() - accepted.keys())
    if unknown and not any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values()):
        hint = suggestion(unknown[0], list(accepted)[len(positional) :])
        raise SettingError((*key, unknown[0]), f"unknown key for {kind.__name__}. {hint}")
    for name, value in arguments.items():
        if name in accepted:
            arguments[name] = _as_meant(value, accepted[name], (*key, name))
    try:
        return kind(*positional, **arguments)
    except (TypeError, ValueError, UserError) as error:
        raise SettingError(key, f"{kind.__name__} refuses these settings: {error}") from None


def _as_meant(value: Any, parameter: inspect.Parameter, key: tuple[str, ...]) -> Any:
    """YAML reads `no`, `"3"` and `10, 20` as text, which a class may misread: MultiStepLR would never decay."""
    if isinstance(value, list):
        return [_as_meant(item, parameter, key) for item in value]
    if not isinstance(value, str):
        return value
    # Read as text, since an annotation may name what its module imports only for type checkers.
    types = set(re.findall(r"\b\w+\b(?!\.)", str(parameter.annotation))) - _NEUTRAL
    if isinstance(parameter.default, bool) or types == {"bool"}:
        return yes_or_no(value)
    if not (types and types <= _NUMERIC and re.search(r"\d", value)):
        return value
    for number in (int, float):
        with suppress(ValueError):
            return number(value)
    raise SettingError(key, f"{value!r} is read as text. Write a number such as 0.5, or a list such as [10, 20].")
