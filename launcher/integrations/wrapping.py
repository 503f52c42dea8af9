"""Neither library has a hook at the one moment when its state is whole, so the callbacks add their own."""

from collections.abc import Callable
from typing import Any


def call_after(owner: Any, method: str, hook: Callable[[], None]) -> Callable[[], None]:
    """Has `hook` follow each call of this one object's method. Returns a function that undoes it."""
    original = getattr(owner, method)

    def wrapped(*arguments: Any, **keywords: Any) -> Any:
        result = original(*arguments, **keywords)
        hook()
        return result

    setattr(owner, method, wrapped)
    return lambda: delattr(owner, method)
