"""The one walk over nested values, and what is built on it: the plain form that checkpoints hold, and its bytes."""

import copy
import dataclasses
import io
import marshal
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping, MutableMapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from launcher.config.section import Key, dotted
from launcher.core.records import fields_of, name_of_class, new_record
from launcher.errors import UserError

INSIDE: Any = object()
TYPE = "__launcher_type__"  # marks a dict that stands for something which `weights_only=True` would not bring back

_PLAIN = {type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size}
_FACTORIES = {factory.__name__: factory for factory in (int, float, list, dict, set)}


def walk(value: Any, visit: Callable[[Any, Key], Any], key: Key = ()) -> Any:
    """A copy of `value` in which each thing is what `visit(thing, key)` returns.

    For `INSIDE`, the walk goes into a mapping, list, tuple or dataclass, and leaves anything else as it is.
    """
    if (result := visit(value, key)) is not INSIDE:
        return result
    if isinstance(value, Mapping):
        # A list of them, since a script's other threads may be adding to it.
        items = {name: walk(item, visit, (*key, name)) for name, item in list(value.items())}
        if type(value) is dict or not isinstance(value, MutableMapping):
            return items
        mapping = copy.copy(value)  # keeps a subclass, and the versions that a state dict carries
        for name, item in items.items():
            mapping[name] = item
        return mapping
    if isinstance(value, list | tuple):
        walked = [walk(item, visit, (*key, index)) for index, item in enumerate(value)]
        return type(value)(*walked) if hasattr(value, "_fields") else type(value)(walked)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        result = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(result, field.name, walk(getattr(value, field.name), visit, (*key, field.name)))
        return result
    return value


def map_tensors(convert: Callable[[Tensor, Key], Any], value: Any, key: Key = ()) -> Any:
    return walk(value, lambda each, key: convert(each, key) if isinstance(each, Tensor) else INSIDE, key)


def tensors_in(value: Any) -> dict[Key, Tensor]:
    found: dict[Key, Tensor] = {}
    map_tensors(lambda tensor, key: found.setdefault(key, tensor), value)
    return found


def with_value(holder: Any, key: Key, value: Any) -> Any:
    """`holder` with `value` at `key`. Only the containers on the way are copied, and a missing one is made."""
    if not key:
        return value
    name: Any = key[0]
    holder = ([] if isinstance(name, int) else {}) if holder is None else copy.copy(holder)
    if isinstance(holder, list):
        holder.extend([None] * (name + 1 - len(holder)))
    holder[name] = with_value(holder[name] if isinstance(holder, list) else holder.get(name), key[1:], value)
    return holder


def value_at(holder: Any, key: Key) -> Any:
    for name in key:
        holder = holder[name]
    return holder


def _to_cpu(tensor: Tensor, key: Key) -> Tensor:
    return tensor.detach().cpu()


def as_plain(
    value: Any,
    key: Key = (),
    convert: Callable[[Tensor, Key], Any] = _to_cpu,
    convert_number: Callable[[Any], Any] = np.generic.item,
    is_record: Callable[[Any], bool] = lambda value: False,
) -> Any:
    """`value` in tensors and plain values, which load safely. By default it shares the tensors that are on the CPU."""

    def visit(value: Any, key: Key) -> Any:
        kind = type(value)
        if kind in _PLAIN:
            return value
        if isinstance(value, Tensor):
            return convert(value, key)
        if kind in (list, tuple):
            return kind(value) if _PLAIN.issuperset(map(type, value)) else INSIDE
        if kind in (dict, OrderedDict, Counter) and _PLAIN.issuperset(map(type, value)):
            return INSIDE
        if isinstance(value, dict):
            items = {walk(name, visit, key): walk(item, visit, (*key, name)) for name, item in value.items()}
            if isinstance(value, defaultdict) and (factory := value.default_factory) in _FACTORIES.values():
                return {TYPE: "defaultdict", "values": items, "factory": factory.__name__}  # type: ignore[union-attr]
            return kind(items) if kind in (OrderedDict, Counter) else items
        if isinstance(value, np.generic) and type(value.item()) in _PLAIN:
            return convert_number(value)
        if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
            return {TYPE: "ndarray", "values": torch.from_numpy(value.astype(value.dtype.newbyteorder("="), order="C"))}
        if isinstance(value, Path):
            return {TYPE: "path", "values": str(value)}
        if isinstance(value, deque):
            return {TYPE: "deque", "values": walk(list(value), visit, key), "maxlen": value.maxlen}
        if key and is_record(value) and (name := name_of_class(kind)):
            return {TYPE: "record", "values": walk(fields_of(value), visit, key), "class": name}
        for base in (list, tuple, set):
            if isinstance(value, base):
                return base(walk(list(value), visit, key))
        raise UserError(
            f"{dotted(key)} is a {kind.__name__}, which a checkpoint cannot hold safely. "
            "Keep state in tensors, arrays, numbers, text, lists and dicts."
        )

    try:
        return walk(value, visit, key)
    finally:
        visit = None  # type: ignore[assignment]  # as a cycle, it would keep the script's objects for long


def with_its_gpu(tensor: Tensor, own: torch.device) -> Any:
    """Marks a tensor that must come back on a GPU. They are counted from the rank's own, which may be another then."""
    return (
        {TYPE: "gpu", "values": tensor, "offset": tensor.device.index - (own.index or 0)} if tensor.is_cuda else tensor
    )


def from_plain(value: Any, own: torch.device | None = None) -> Any:
    """Brings back what the marks stand for. Tensors go back to GPUs only if the rank has one of its `own`."""

    def visit(value: Any, key: Key) -> Any:
        if type(value) is not dict or TYPE not in value:
            return INSIDE
        values = walk(value["values"], visit)
        match value[TYPE]:
            case "ndarray":
                return values.numpy().copy()
            case "number":
                return np.dtype(value["dtype"]).type(values)
            case "leaf":
                return values.requires_grad_()
            case "record":
                return new_record(value["class"], values)
            case "path":
                return Path(values)
            case "deque":
                return deque(values, value["maxlen"])
            case "defaultdict":
                return defaultdict(_FACTORIES[value["factory"]], values)
            case "gpu" if own is not None and own.type == "cuda":
                return values.to(torch.device("cuda", (own.index + value["offset"]) % torch.cuda.device_count()))
        return values

    return walk(value, visit)


# Between ranks, the plain form travels in marshal's format. Unlike a pickle, that cannot name anything to call.

_WIRE = "__launcher_wire__"
_VERSION = 2  # later ones track shared objects, so that equal values may give other bytes


def to_bytes(plain: Any) -> bytes:
    try:
        return marshal.dumps(plain, _VERSION)
    except ValueError:  # it has more than Python's own types
        return marshal.dumps(walk(plain, _for_the_wire), _VERSION)


def from_bytes(data: bytes) -> Any:
    return walk(marshal.loads(data), _from_the_wire)


def _for_the_wire(value: Any, key: Key) -> Any:
    if isinstance(value, Tensor):
        if value.layout is not torch.strided or value.is_quantized or value.is_nested:
            torch.save(value, file := io.BytesIO())
            return {_WIRE: "file", "values": file.getvalue()}
        flat = torch.empty(value.numel(), dtype=value.dtype, device="cpu").copy_(value.detach().reshape(-1))
        return {_WIRE: str(value.dtype), "values": flat.view(torch.uint8).numpy().tobytes(), "shape": (*value.shape,)}
    if isinstance(value, OrderedDict | Counter):
        return {_WIRE: type(value).__name__, "values": walk([dict(value), vars(value)], _for_the_wire)}
    if isinstance(value, torch.dtype | torch.device | torch.Size):
        return {_WIRE: type(value).__name__, "values": (*value,) if isinstance(value, torch.Size) else str(value)}
    return INSIDE


def _from_the_wire(value: Any, key: Key) -> Any:
    if type(value) is not dict or _WIRE not in value:
        return INSIDE
    kind, values = value[_WIRE], value["values"]
    match kind:
        case "file":
            return torch.load(io.BytesIO(values), weights_only=True)
        case "OrderedDict" | "Counter":
            items, attributes = walk(values, _from_the_wire)
            mapping = (Counter if kind == "Counter" else OrderedDict)(items)
            vars(mapping).update(attributes)
            return mapping
        case "dtype":
            return _dtype_named(values)
        case "device":
            return torch.device(values)
        case "Size":
            return torch.Size(values)
    dtype = _dtype_named(kind)
    flat = torch.frombuffer(bytearray(values), dtype=dtype) if values else torch.empty(0, dtype=dtype, device="cpu")
    return flat.view(value["shape"])


def _dtype_named(name: str) -> torch.dtype:
    return getattr(torch, name.removeprefix("torch."))
