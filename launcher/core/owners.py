"""Finds the objects whose attributes a script may keep state in, and reads and sets those."""

import argparse
import sys
import sysconfig
from collections import UserDict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from enum import Enum
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple

from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset, Sampler

from launcher.core.registry import is_stateful

MAX_ITEMS = 1000  # a longer container is taken as a whole

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_OF_ANY_MODULE = {*vars(nn.Module()), "_device"}
_WRAPPERS = ("torch.distributed.", "torch.nn.parallel.", "torch._dynamo.")
_OPEN = Dataset | Sampler | SimpleNamespace | argparse.Namespace | UserDict


class Namespace:
    """Stands for something that is no object, such as a function's variables."""

    __slots__ = ("__dict__", "is_made_anew", "package")

    package: str  # whose classes are the script's own, even if it is installed
    is_made_anew: bool  # in each epoch

    def put(self, name: str, value: Any) -> None:
        vars(self)[name] = value


class Owner(NamedTuple):
    path: str
    thing: Any
    attributes: dict[str, Any]
    is_data: bool


def walk_owners(
    roots: Mapping[str, Any],
    data: Mapping[str, Any],
    left_out: Collection[str],
    is_saved_whole: Callable[[Any], bool],
    passed_over: tuple[type, ...],
) -> Iterator[Owner]:
    """It goes into submodules, datasets, samplers, objects of the script's own classes, and containers of such.

    `left_out` has names, or paths with the name.
    """
    waiting = deque((path, each, False) for path, each in roots.items())
    waiting += ((path, each, True) for path, each in data.items())
    seen = {id(each) for _, each, _ in waiting}
    packages = {each.package for each in roots.values() if isinstance(each, Namespace)}
    while waiting:
        path, owner, is_data = waiting.popleft()
        is_holder = hasattr(owner, "__dict__") or (isinstance(owner, dict | list | tuple) and not is_data)
        if not is_holder or (is_data and isinstance(owner, Iterable) and is_stateful(owner)):
            continue
        attributes = {name: each for name, each in _attributes_of(owner) if not is_named(path, name, left_out)}
        yield Owner(path, owner, attributes, is_data)
        children = dict(owner.named_children()) if isinstance(owner, nn.Module) else {}
        for name, each in (children | attributes).items():
            each = each if name in children else unwrapped(each)
            if isinstance(each, DataLoader) and not is_named(path, name, left_out):
                name, each = f"{name}.dataset", each.dataset
            if id(each) in seen or isinstance(each, passed_over) or is_named(path, name, left_out):
                continue
            if name in children or (_is_open(each, packages, is_data) and not is_saved_whole(each)):
                seen.add(id(each))
                waiting.append((f"{path}.{name}", each, is_data or isinstance(each, Dataset | Sampler)))


def get(owner: Any, name: str) -> Any:
    """None for one that it does not have."""
    if isinstance(owner, list | tuple):
        return owner[int(name)] if int(name) < len(owner) else None
    return owner.get(name) if isinstance(owner, dict) else getattr(owner, name, None)


def put(owner: Any, name: str, value: Any) -> None:
    if isinstance(owner, Namespace):
        owner.put(name, value)
    elif isinstance(owner, dict):
        owner[name] = value
    elif isinstance(owner, list):
        owner[int(name) : int(name) + 1] = [value]
    elif not isinstance(owner, tuple):
        (object.__setattr__ if name in vars(owner) else setattr)(owner, name, value)


def has_state(value: Any) -> bool:
    return is_stateful(type(value)) and not isinstance(value, DataLoader | Dataset | Sampler)


def unwrapped(each: Any) -> Any:
    """A model without DDP and torch.compile, so that the keys are its own and a later attempt may do without them."""
    while isinstance(each, nn.Module):
        if isinstance(each, nn.parallel.DistributedDataParallel | nn.DataParallel):
            each = each.module
        elif "_orig_mod" in each._modules:
            each = each._orig_mod
        else:
            break
    return each


def identity(thing: Any) -> int:
    """The same for a model or an optimizer and for its wrappers."""
    return id(thing.param_groups if isinstance(thing, Optimizer) else unwrapped(thing))


def by_class(objects: Iterable[Any]) -> dict[str, Any]:
    """Names for callbacks, which stay when one of another class is added."""
    named: dict[str, Any] = {}
    for each in objects:
        name = type(each).__name__
        while name in named:
            name += "'"
        named[name] = each
    return named


def is_library_file(file: str) -> bool:
    return file.startswith((*_LIBRARIES, "<frozen")) or "/site-packages/" in file


def is_the_scripts_own(thing: Any) -> bool:
    return _is_own_class(type(thing))  # type: ignore[arg-type]


@cache
def _is_own_class(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None) or _LIBRARIES[0]
    return not kind.__module__.startswith("launcher.") and (kind.__module__ == "__main__" or not is_library_file(file))


def _is_open(value: Any, packages: Collection[str], is_data: bool) -> bool:
    kind = type(value)
    if issubclass(kind, dict):
        return not is_data and len(value) <= MAX_ITEMS and all(type(key) is str for key in value)
    if issubclass(kind, list | tuple):
        return not is_data and len(value) <= MAX_ITEMS
    if issubclass(kind, Enum | type):
        return False
    return (
        issubclass(kind, _OPEN | nn.Module)
        or is_the_scripts_own(value)
        or kind.__module__.partition(".")[0] in packages
    )


def is_named(path: str, name: str, names: Collection[str]) -> bool:
    whole = f".{path}.{name}"
    return any(whole.endswith(f".{each}") for each in names)


def _attributes_of(owner: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(owner, list | tuple):
        yield from ((str(index), each) for index, each in enumerate(owner))
    elif isinstance(owner, nn.Module) and str(type(owner).__init__.__module__).startswith(_WRAPPERS):
        return  # a wrapper has only its own workings
    elif isinstance(owner, nn.Module):
        yield from ((name, each) for name, each in vars(owner).items() if name not in _OF_ANY_MODULE)
        yield from ((name, getattr(owner, name, None)) for name in sorted(owner._non_persistent_buffers_set))
    else:
        items = list((owner if isinstance(owner, dict) else vars(owner)).items())
        yield from ((name, each) for name, each in items if not name.startswith("__"))
