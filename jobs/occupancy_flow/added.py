"""Config keys that the first release did not have."""

from typing import Any

from pydantic import Field


def added(default: Any) -> Any:
    """The key is stored only when it is set, so that a run which does not use it keeps the config that it had."""
    return Field(default=default, exclude_if=lambda value: value == default)
