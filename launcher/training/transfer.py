"""Moves batches of any nesting to the device."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch


def map_tensors(function: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """`value` with `function` applied to each tensor in its dicts, lists, tuples and dataclasses."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, Mapping):
        items = {key: map_tensors(function, item) for key, item in value.items()}
        if not isinstance(value, MutableMapping):
            return items
        mapping = copy.copy(value)  # keeps a subclass and its attributes
        mapping.update(items)
        return mapping
    if isinstance(value, list | tuple):
        mapped = [map_tensors(function, item) for item in value]
        return type(value)(*mapped) if hasattr(value, "_fields") else type(value)(mapped)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        result = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(result, field.name, map_tensors(function, getattr(value, field.name)))
        return result
    return value


def pinned(batch: Any) -> Any:
    return map_tensors(torch.Tensor.pin_memory, batch)


def on_device(batches: Iterator[Any], device: torch.device) -> Iterator[Any]:
    return _copied_on_the_side(batches, device) if device.type == "cuda" else batches


def _copied_on_the_side(batches: Iterator[Any], device: torch.device) -> Iterator[Any]:
    """The host runs ahead of the GPU, so a copy on its own stream overlaps the step before it."""
    side = torch.cuda.Stream(device)
    for batch in batches:
        main = torch.cuda.current_stream(device)

        def move(tensor: torch.Tensor, main: torch.cuda.Stream = main) -> torch.Tensor:
            moved = tensor.to(device, non_blocking=True)
            moved.record_stream(main)  # or its memory could be reused while the step still reads it
            return moved

        with torch.cuda.stream(side):
            moved = map_tensors(move, batch)
        main.wait_stream(side)
        yield moved
