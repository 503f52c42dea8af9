"""Turns state into tensors on the CPU and plain values, which load safely, and back."""

import copy
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from launcher.config.section import Key, dotted
from launcher.errors import UserError

_PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size)
_FACTORIES = {factory.__name__: factory for factory in (int, float, list, dict, set)}
_TYPE = "__launcher_type__"  # marks a dict that stands for a type which `weights_only=True` refuses


class StateCopier:
    """Copies state to the CPU, into the same buffers each time, since fresh memory is most of a copy's cost.

    From a GPU it copies on a stream of its own, so that a copy in another thread runs beside the training's kernels.
    """

    def __init__(self) -> None:
        self._buffers: dict[Key, torch.Tensor] = {}
        self._streams: dict[torch.device, torch.cuda.Stream] = {}  # of the copy in progress

    def copy(self, value: Any, key: Key = ()) -> Any:
        copied = _plain(value, key, self._copy_tensor)
        while self._streams:  # their copies are only queued so far
            self._streams.popitem()[1].synchronize()
        return copied

    def _copy_tensor(self, tensor: torch.Tensor, key: Key) -> torch.Tensor:
        if tensor.layout != torch.strided:
            return tensor.detach().to("cpu", copy=True)
        buffer = self._buffers.get(key)
        if buffer is None or buffer.shape != tensor.shape or buffer.dtype != tensor.dtype:
            buffer = self._buffers[key] = torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda)
        if not tensor.is_cuda:
            return buffer.copy_(tensor.detach())
        with torch.cuda.stream(self._stream_of(tensor.device)):
            return buffer.copy_(tensor.detach(), non_blocking=True)

    def _stream_of(self, device: torch.device) -> torch.cuda.Stream:
        if device not in self._streams:
            self._streams[device] = torch.cuda.Stream(device)
            self._streams[device].wait_stream(torch.cuda.current_stream(device))  # the last update may still be queued
        return self._streams[device]


def as_plain(value: Any, key: Key = ()) -> Any:
    """`value` as tensors on the CPU and plain values. It shares the tensors that are on the CPU already."""
    return _plain(value, key, lambda tensor, key: tensor.detach().cpu())


def converted(value: Any, convert: Callable[[torch.Tensor], torch.Tensor], key: Key = ()) -> Any:
    """As `as_plain`, with the caller's own way of bringing a tensor to the CPU."""
    return _plain(value, key, lambda tensor, key: convert(tensor))


def check_plain(value: Any, key: Key = ()) -> None:
    """Raises if a checkpoint could not hold `value`. It copies no tensor."""
    _plain(value, key, lambda tensor, key: None)


def _plain(value: Any, key: Key, convert_tensor: Any) -> Any:
    def items_of(items: Any) -> list[Any]:
        return [_plain(item, (*key, index), convert_tensor) for index, item in enumerate(items)]

    if isinstance(value, torch.Tensor):
        return convert_tensor(value, key)
    if type(value) in _PLAIN:
        return value
    if isinstance(value, np.generic) and type(value.item()) in _PLAIN:
        return value.item()
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return {_TYPE: "ndarray", "values": torch.from_numpy(value.astype(value.dtype.newbyteorder("="), order="C"))}
    if isinstance(value, deque):
        return {_TYPE: "deque", "values": items_of(value), "maxlen": value.maxlen}
    if isinstance(value, dict):
        result: Any = {}
        if type(value) in (OrderedDict, Counter):
            result = copy.copy(value)  # keeps the versions that a state dict carries
        for name, item in value.items():
            result[_plain(name, key, convert_tensor)] = _plain(item, (*key, name), convert_tensor)
        if isinstance(value, defaultdict) and (factory := value.default_factory) in _FACTORIES.values():
            return {_TYPE: "defaultdict", "values": result, "factory": factory.__name__}  # type: ignore[union-attr]
        return result
    for kind in (list, tuple, set):
        if isinstance(value, kind):
            return kind(items_of(value))
    raise UserError(
        f"{dotted(key)} is a {type(value).__name__}, which a checkpoint cannot hold safely. "
        "Keep state in tensors, arrays, numbers, text, lists and dicts."
    )


def from_plain(value: Any) -> Any:
    """Brings back the arrays, deques and defaultdicts. It changes `value` in place."""
    if type(value) in (list, tuple):
        return type(value)(map(from_plain, value))
    if not isinstance(value, dict):
        return value
    for name, item in value.items():
        value[name] = from_plain(item)
    match value.get(_TYPE):
        case "ndarray":
            return value["values"].numpy()
        case "deque":
            return deque(value["values"], value["maxlen"])
        case "defaultdict":
            return defaultdict(_FACTORIES[value["factory"]], value["values"])
    return value
