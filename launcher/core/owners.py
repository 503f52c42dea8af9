"""The one walk through a user's objects: it finds those that may keep state, and reads and sets their attributes."""

import argparse
import functools
import random
import sys
import sysconfig
from collections import UserDict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from types import FrameType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset, Sampler

from launcher.core.random_state import Generator
from launcher.core.registry import is_stateful

MAX_ITEMS = 1000  # a longer container is taken as a whole

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_MACHINERY = vars(nn.Module()).keys() - {"training"}
_OF_ANY_MODULE = {*_MACHINERY, "training", "_device"}
_GLOBAL_GENERATORS = (torch.default_generator, np.random.random.__self__, random.random.__self__)  # type: ignore[attr-defined]
_LEAVES = (type(None), int, float, str, bytes, Tensor, np.ndarray, np.generic, type, Enum, ModuleType, Generator)
_WRAPPERS = ("torch.distributed.", "torch.nn.parallel.", "torch._dynamo.")
_PARTS_OF_A_LOADER = ("dataset", "sampler", "batch_sampler", "collate_fn")
_OPEN = Dataset | Sampler | SimpleNamespace | argparse.Namespace | UserDict | nn.Module

Holders = dict[str, Any]  # objects and containers by their dotted paths, nearest first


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


def _walk(roots: Holders, below: Callable[[str, Any], Iterable[tuple[Any, Any]]]) -> Holders:
    """Each thing once. Closures come last, since stored runs depend on the paths and the order of the rest."""
    found, seen = {}, set(map(id, roots.values()))
    waiting, closures = deque(roots.items()), deque[tuple[str, Any]]()
    while waiting or closures:
        path, thing = (waiting or closures).popleft()
        found[path] = thing
        for name, each in below(path, thing):
            if id(each) not in seen:
                seen.add(id(each))
                (closures if type(each) is FunctionType else waiting).append((path_of(path, name), each))
    return found


def holders_in(roots: Holders, enters: Callable[[Any], bool] = lambda each: True) -> Holders:
    """The roots and all below them that it `enters`: containers, closures and objects, a library's too."""

    def below(path: str, thing: Any) -> Iterator[tuple[Any, Any]]:
        return ((name, each) for name, each in members(thing) if is_holder(each) and enters(each))

    return _walk({path: each for path, each in roots.items() if is_holder(each)}, below)


def walk_owners(
    roots: Mapping[str, Any],
    data: Mapping[str, Any],
    left_out: Collection[str],
    is_saved_whole: Callable[[Any], bool],
    passed_over: tuple[type, ...],
) -> Iterator[Owner]:
    """It goes only into submodules, datasets, samplers, objects of the script's own classes, and containers of such.

    `left_out` has names, or paths with the name. Of a sampler, only what its loader restores is `passed_over`.
    """
    owners, in_data = [], set(data)
    packages = {each.package for each in roots.values() if isinstance(each, Namespace)}

    def below(path: str, owner: Any) -> Iterator[tuple[str, Any]]:
        is_data = path in in_data
        has_attributes = hasattr(owner, "__dict__") or (isinstance(owner, dict | list | tuple) and path not in data)
        is_sampler = isinstance(owner, passed_over) and isinstance(owner, Sampler)
        if not has_attributes or ((is_data or is_sampler) and isinstance(owner, Iterable) and is_stateful(owner)):
            return
        attributes = {name: each for name, each in attributes_of(owner) if not is_named(path, name, left_out)}
        if is_sampler:
            attributes = {name: each for name, each in attributes.items() if not _is_its_loaders(name, each)}
        owners.append(Owner(path, owner, attributes, is_data))
        children = dict(owner.named_children()) if isinstance(owner, nn.Module) else {}
        for name, each in (children | dict(_through_loaders(attributes))).items():
            is_passed_over = isinstance(each, passed_over)
            if (is_passed_over and not isinstance(each, Sampler)) or is_named(path, name, left_out):
                continue
            if name in children or (_is_open(each, packages, is_data) and not is_saved_whole(each)):
                if is_data or (isinstance(each, Dataset | Sampler) and not is_passed_over):
                    in_data.add(path_of(path, name))
                yield name, each

    _walk({**roots, **data}, below)
    return iter(owners)


def _through_loaders(attributes: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, each in attributes.items():
        if isinstance(each, DataLoader):
            yield from ((f"{name}.{part}", getattr(each, part, None)) for part in _PARTS_OF_A_LOADER)
        else:
            yield name, unwrapped(each)


def _is_its_loaders(name: str, value: Any) -> bool:
    return type(value) is int or isinstance(value, Generator) or name in ("dataset", "data_source")


def generators_in(holders: Holders) -> dict[str, Generator]:
    found = ((path, name, each) for path, holder in holders.items() for name, each in members(holder))
    return {path_of(path, name): each for path, name, each in found if is_own_generator(each)}


def is_own_generator(value: Any) -> bool:
    is_generator = issubclass(type(value), Generator) and not isinstance(value, random.SystemRandom)
    return is_generator and not any(value is each for each in _GLOBAL_GENERATORS)


def is_holder(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, dict | list | tuple):
        return len(value) <= MAX_ITEMS or isinstance(next(iter(value)), nn.Module | Dataset)
    if issubclass(kind, _OPEN | MethodType | functools.partial):
        return True
    if kind is FunctionType:
        return bool(value.__closure__) and is_of_a_user(value.__globals__.get("__name__"))
    has_attributes = not issubclass(kind, _LEAVES) and isinstance(getattr(value, "__dict__", None), dict)
    return has_attributes and is_of_a_user(kind.__module__)


def is_of_a_user(module: object) -> bool:
    """Pools, queues, loggers and torch's workings are no state of the user's, and other threads may change them."""
    name = str(module)
    return name.partition(".")[0] not in sys.stdlib_module_names and not name.startswith(("launcher.", *_WRAPPERS))


def contents(holder: Any) -> Mapping[Any, Any]:
    """A container's items, an object's attributes or a closure's variables."""
    if isinstance(holder, dict):
        return holder
    if isinstance(holder, list | tuple):
        return dict(enumerate(holder))
    if isinstance(holder, functools.partial):
        return {"func": holder.func, "args": holder.args, "keywords": holder.keywords}
    if isinstance(holder, MethodType):
        return {"__self__": holder.__self__}
    if not isinstance(holder, FunctionType):
        return getattr(holder, "__dict__", {})
    found = {}
    for name, cell in _cells_of(holder).items():
        with suppress(ValueError):  # it has no value yet
            found[name] = cell.cell_contents
    return found


def members(holder: Any) -> list[tuple[Any, Any]]:
    """As `contents`, but a module gives its children in place of torch's own bookkeeping."""
    if isinstance(holder, nn.Module):
        return [*(each for each in vars(holder).items() if each[0] not in _MACHINERY), *holder.named_children()]
    return list(contents(holder).items())


def path_of(holder: str, name: Any) -> str:
    return f"{holder}.{name}" if holder else str(name)


def get(owner: Any, name: str) -> Any:
    """None for one that it does not have."""
    if isinstance(owner, list | tuple):
        return owner[int(name)] if int(name) < len(owner) else None
    return owner.get(name) if isinstance(owner, dict) else getattr(owner, name, None)


def put(owner: Any, name: Any, value: Any) -> None:
    if isinstance(owner, Namespace):
        type(owner).put(owner, name, value)  # it may have a variable called `put`
    elif isinstance(owner, FunctionType):
        _cells_of(owner)[name].cell_contents = value
    elif isinstance(owner, type):
        setattr(owner, name, value)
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


def is_launchers(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("launcher.")


def is_library_file(file: str) -> bool:
    return file.startswith((*_LIBRARIES, "<frozen")) or "/site-packages/" in file


def is_the_scripts_own(thing: Any) -> bool:
    return _is_own_class(type(thing))  # type: ignore[arg-type]


def is_the_scripts_code(function: Any) -> bool:
    while isinstance(function, functools.partial | MethodType):
        function = function.func if isinstance(function, functools.partial) else function.__func__
    if not isinstance(function, FunctionType):
        return is_the_scripts_own(function)
    return not (str(function.__module__).startswith("launcher.") or is_library_file(function.__code__.co_filename))


@functools.cache
def _is_own_class(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None) or _LIBRARIES[0]
    return not kind.__module__.startswith("launcher.") and (kind.__module__ == "__main__" or not is_library_file(file))


def _is_open(value: Any, packages: Collection[str], is_data: bool) -> bool:
    kind = type(value)
    if issubclass(kind, dict):
        return not is_data and len(value) <= MAX_ITEMS and all(type(key) is str for key in value)
    if issubclass(kind, list | tuple):
        return len(value) <= MAX_ITEMS and (not is_data or (bool(value) and all(map(_is_part_of_data, value))))
    if issubclass(kind, Enum | type):
        return False
    if is_data and callable(value) and is_of_a_user(kind.__module__):  # a library's transform
        return True
    return issubclass(kind, _OPEN) or is_the_scripts_own(value) or kind.__module__.partition(".")[0] in packages


def _is_part_of_data(value: Any) -> bool:
    return callable(value) or isinstance(value, Dataset)


def is_named(path: str, name: str, names: Collection[str]) -> bool:
    whole = f".{path}.{name}"
    return any(whole.endswith(f".{each}") for each in names)


def _cells_of(function: FunctionType) -> dict[str, Any]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def attributes_of(owner: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(owner, list | tuple):
        yield from ((str(index), each) for index, each in enumerate(owner))
    elif isinstance(owner, nn.Module) and str(type(owner).__init__.__module__).startswith(_WRAPPERS):
        return  # a wrapper has only its own workings
    elif isinstance(owner, nn.Module):
        yield from (each for each in list(vars(owner).items()) if each[0] not in _OF_ANY_MODULE)
        yield from ((name, getattr(owner, name, None)) for name in sorted(owner._non_persistent_buffers_set))
    else:
        items = list((owner if isinstance(owner, dict) else vars(owner)).items())
        yield from ((name, each) for name, each in items if not name.startswith("__"))
