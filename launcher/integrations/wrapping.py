"""Neither library has a hook at the moments that matter here, so the callbacks add their own."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any


@contextmanager
def changed(owner: Any, **values: Any) -> Iterator[None]:
    """Gives this one object other attributes or methods for a while."""
    earlier = {name: vars(owner)[name] for name in values if name in vars(owner)}
    for name, value in values.items():
        setattr(owner, name, value)
    try:
        yield
    finally:
        for name in values:
            setattr(owner, name, earlier[name]) if name in earlier else delattr(owner, name)


def around(owner: Any, method: str, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """Has `wrapper` take each call of the method. Its first argument is the method itself."""
    original = getattr(owner, method)
    return changed(owner, **{method: lambda *arguments, **keywords: wrapper(original, *arguments, **keywords)})


def after(owner: Any, method: str, hook: Callable[[], None]) -> AbstractContextManager[None]:
    def wrapper(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        result = original(*arguments, **keywords)
        hook()
        return result

    return around(owner, method, wrapper)


def nothing(*arguments: Any, **keywords: Any) -> None:
    pass
