"""Neither library has a hook at the moments that matter here, so the callbacks add their own."""

import builtins
import io
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch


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


@contextmanager
def keeping_files() -> Iterator[None]:
    """For a hook that is called a second time. A file that was there stays as the first call wrote it."""
    start, own = time.time(), set[str]()

    def is_kept(file: Any) -> bool:
        if not isinstance(file, str | os.PathLike) or (path := os.path.abspath(file)) in own:
            return False
        if os.path.isfile(path) and os.path.getsize(path) and os.path.getmtime(path) < start:
            return True
        own.add(path)
        return False

    def opening(original: Callable[..., Any], file: Any, mode: str = "r", *rest: Any, **options: Any) -> Any:
        return original(os.devnull if {*mode} & {*"wa"} and is_kept(file) else file, mode, *rest, **options)

    def saving(original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        file = arguments[1] if len(arguments) > 1 else options.get("f")
        return None if is_kept(file) else original(*arguments, **options)

    def moving(original: Callable[..., Any], src: Any, dst: Any, **options: Any) -> None:
        if not options and is_kept(dst):
            os.remove(src)
        else:
            original(src, dst, **options)

    with ExitStack() as patches:
        wrappers = [(builtins, "open", opening), (io, "open", opening), (torch, "save", saving)]
        wrappers += [(os, "rename", moving), (os, "replace", moving)]
        if safetensors := sys.modules.get("safetensors.torch"):
            wrappers += [(safetensors, "serialize_file", saving)]
        for owner, name, wrapper in wrappers:
            patches.enter_context(around(owner, name, wrapper))
        yield
