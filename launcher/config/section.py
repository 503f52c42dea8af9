"""The base of every config section, a job's `Params` among them."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field

Key = tuple[str | int, ...]
Model = TypeVar("Model", bound=BaseModel)


class Section(BaseModel):
    """Strict, frozen and closed. Config is validated as JSON, so text may fill a `Path` and a list a tuple."""

    model_config = ConfigDict(strict=True, frozen=True, extra="forbid", ser_json_inf_nan="constants")


def added(default: Any) -> Any:
    """A key that format 1 did not have. It is stored only when it is set, so older launchers can run the other runs."""
    return Field(default=default, exclude_if=lambda value: value == default)


def changed(section: Model, changes: Mapping[str, Any]) -> Model:
    """A copy with other values, by their dotted keys. They are not checked."""
    for key, value in changes.items():
        name, _, rest = key.partition(".")
        section = section.model_copy(update={name: changed(getattr(section, name), {rest: value}) if rest else value})
    return section


def leaves(value: Any, key: Key = ()) -> Iterator[tuple[Key, Any]]:
    """Every plain value in nested sections, dicts and lists, with the key that leads to it."""
    if isinstance(value, BaseModel):
        value = dict(value)
    if isinstance(value, dict | list | tuple):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, (*key, name))
    else:
        yield key, value


def paths_in(section: BaseModel) -> dict[Key, Path]:
    return {key: value for key, value in leaves(section) if isinstance(value, Path)}


def dotted(key: Key) -> str:
    return ".".join(map(str, key))
