"""One attribute's value: whether a checkpoint can hold it, whether it has changed, and how it comes back."""

import marshal
import random
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Sized
from contextlib import suppress
from dataclasses import is_dataclass
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from launcher.core.digest import exact_digest, quick_digest
from launcher.core.nested import INSIDE, TYPE, as_plain, walk
from launcher.core.owners import MAX_ITEMS, get, has_state, is_the_scripts_own, put
from launcher.core.random_state import Generator, set_state, state_of
from launcher.core.records import is_named_tuple
from launcher.core.registry import refilled
from launcher.core.torch_internals import is_sharded
from launcher.errors import UserError

SCALARS = (type(None), bool, int, float, str, Enum, np.number, np.bool_)
KINDS = ("assigned", "in place", "state", "enum")  # any other names a random generator
MAPPED_BYTES = 2**28  # a tensor of that size in memory that is not torch's is a mapped file, which is not read

_GENERATORS = {"Generator": np.random.Generator, "RandomState": np.random.RandomState, "Random": random.Random}


class Weights:
    """Knows the tensors that only refer to a saved one, as those of `best = model.state_dict()` do."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._slots: list[tuple[Any, str]] = [
            (registry, name)
            for module in modules
            for registry in (module._parameters, module._buffers)
            for name, each in registry.items()
            if type(each) in (Tensor, nn.Parameter) and name not in module._non_persistent_buffers_set
        ]
        self._indices = {_address(self.at(index)): index for index in range(len(self._slots))}

    def index_of(self, tensor: Tensor) -> int | None:
        index = self._indices.get(_address(tensor)) if type(tensor) is Tensor else None
        return index if index is not None and _address(self.at(index)) == _address(tensor) else None

    def at(self, index: int) -> Tensor:
        registry, name = self._slots[index]
        return registry[name].detach()


def _address(tensor: Tensor) -> object:
    is_dense = tensor.layout is torch.strided and not tensor.is_nested and tensor.numel()
    return (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype) if is_dense else object()


def _is_overwritten(tensor: Tensor) -> bool:
    """As an output of a model that is compiled with CUDA graphs is, by the next call."""
    try:
        if type(tensor) is Tensor:
            _address(tensor)
    except RuntimeError as error:
        return "CUDAGraphs" in str(error)
    return False


def plain_form(value: Any, convert: Callable[[Tensor], Any] = Tensor.detach, with_records: bool = False) -> list[Any]:
    """A list of its plain form, which is empty if it has none."""

    def is_record(each: Any) -> bool:
        is_own = is_dataclass(type(each)) and is_the_scripts_own(each) and not has_state(each)
        return with_records and (is_own or is_named_tuple(each))

    def of_tensor(tensor: Tensor, key: object) -> Any:
        if (isinstance(tensor, nn.Parameter) and tensor is not value) or tensor.is_meta or is_sharded(tensor):
            raise UserError("It only refers to weights.")
        return convert(torch.empty(0) if _is_overwritten(tensor) else tensor)

    if isinstance(value, np.memmap | random.SystemRandom):
        return []
    if isinstance(value, Enum):
        return [value.name]
    state = state_of(value) if isinstance(value, Generator) else value.state_dict() if has_state(value) else value
    try:
        return [as_plain(state, (), of_tensor, _with_its_type, is_record)]
    except (UserError, RecursionError):
        return []


def digest_of(value: Any, with_records: bool = False) -> str | None:
    """None if it has no plain form."""
    if isinstance(value, SCALARS):
        return repr(value)
    with suppress(RecursionError):
        if plain := plain_form(value if has_state(value) else walk(value, _without_bulk), _stand_in, with_records):
            return exact_digest(plain)
    return None


def description_of(value: Any) -> str:
    """Of what has no plain form: enough to tell whether a later attempt has its like."""
    name = getattr(value, "__qualname__", None) if callable(value) else None
    is_container = isinstance(value, Sized) and isinstance(value, dict | list | tuple | set | deque)
    return str(name or type(value).__qualname__) + (f" of {len(value)}" if is_container else "")


def kind_of(value: Any) -> str | None:
    """Of the things that are saved as something else."""
    if isinstance(value, torch.Generator):
        return f"torch {value.device.type}"
    if isinstance(value, Generator):
        return next(name for name, kind in _GENERATORS.items() if isinstance(value, kind))
    return "enum" if isinstance(value, Enum) else "state" if has_state(value) else None


def assign(owner: Any, name: str, kind: str, value: Any) -> None:
    """In place where it was changed in place, since something else may refer to it."""
    now = get(owner, name)
    if kind == "state":
        now.load_state_dict(value)
    elif kind == "in place":
        put(owner, name, _filled(now, value))
    elif kind == "assigned":
        put(owner, name, type(now)(*value) if hasattr(now, "_fields") and type(value) is tuple else value)
    elif kind == "enum":
        put(owner, name, type(now)[value])
    else:
        set_state(generator := now if kind_of(now) == kind else _new_generator(kind, value), value)
        put(owner, name, generator)


def _filled(now: Any, value: Any) -> Any:
    if isinstance(now, Tensor | np.ndarray) and (now.shape, now.dtype) == (value.shape, value.dtype):
        (now.detach() if isinstance(now, Tensor) else now)[...] = value
        return now
    return refilled(now, value)


def _with_its_type(number: np.generic) -> Any:
    """Python's own number would round differently from then on."""
    return {TYPE: "number", "values": number.item(), "dtype": number.dtype.str}


def _without_bulk(value: Any, key: object) -> Any:
    """A script's variables hold its data too, which is compared at each save."""
    if isinstance(value, np.memmap):
        return object()
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return value.shape, value.dtype.str, value.flags.writeable and zlib.crc32(np.ascontiguousarray(value).data)
    if type(value) in (list, tuple, dict, set) and len(value) > MAX_ITEMS:
        with suppress(ValueError):
            return zlib.crc32(marshal.dumps(value, 2))
    return INSIDE if type(value) in (list, tuple, dict) else value  # another mapping may compute or load its items


def _stand_in(tensor: Tensor) -> Any:
    if tensor.layout is not torch.strided:
        return quick_digest(tensor)
    is_mapped = type(tensor) is Tensor and tensor.nbytes > MAPPED_BYTES and not tensor.untyped_storage().resizable()
    return (tensor.shape, tensor.is_inference() or tensor._version) if is_mapped else tensor.detach()


def _new_generator(kind: str, state: Any) -> Any:
    if kind == "Generator":
        return np.random.Generator(getattr(np.random, state["bit_generator"])())
    return _GENERATORS[kind]() if kind in _GENERATORS else torch.Generator(kind.removeprefix("torch "))
