"""Named tuples and the script's own dataclasses inside a container, such as a replay buffer or a history.

A checkpoint holds their fields and their class's name. Only a class that is imported already comes back.
"""

import dataclasses
import sys
from functools import reduce
from typing import Any

from launcher.errors import UserError


def is_named_tuple(value: Any) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def fields_of(record: Any) -> dict[str, Any]:
    if is_named_tuple(record):
        return record._asdict()
    slots = {each.name: getattr(record, each.name, None) for each in dataclasses.fields(record)}
    return dict(getattr(record, "__dict__", slots))


def name_of_class(kind: type) -> str | None:
    """None for one that a later attempt could not find, as when a function defines it."""
    name = f"{kind.__module__}:{kind.__qualname__}".replace("__mp_main__", "__main__")
    return name if _class_named(name) is kind else None


def new_record(name: str, fields: dict[str, Any]) -> Any:
    """It runs none of the class's code."""
    kind = _class_named(name)
    if isinstance(kind, type) and issubclass(kind, tuple) and getattr(kind, "_fields", None) == (*fields,):
        return tuple.__new__(kind, fields.values())
    if not (isinstance(kind, type) and dataclasses.is_dataclass(kind)):
        raise UserError(f"The checkpoint holds a {name}, which is gone or has changed. Undo that, or start a new run.")
    record = object.__new__(kind)
    for field, value in fields.items():
        object.__setattr__(record, field, value)
    return record


def _class_named(name: str) -> Any:
    module, _, path = name.partition(":")
    return reduce(
        lambda holder, part: getattr(holder, "__dict__", {}).get(part), path.split("."), sys.modules.get(module)
    )
