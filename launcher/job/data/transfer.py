"""Moves batches of any nesting to the device."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from launcher.core.nested import INSIDE, walk


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """`value` with `function` applied to each thing in its dicts, lists, tuples and dataclasses."""

    def visit(each: Any, key: object) -> Any:
        is_container = isinstance(each, Mapping | list | tuple) or (
            dataclasses.is_dataclass(each) and not isinstance(each, type)
        )
        # A packed sequence keeps its lengths on the CPU, and knows how.
        return INSIDE if is_container and not isinstance(each, PackedSequence) else function(each)

    return walk(value, visit)


def moved(batch: Any, device: torch.device | str) -> Any:
    """With everything on `device` that has a `to` method: tensors, packed sequences, graphs."""
    return map_leaves(lambda leaf: leaf.to(device) if callable(getattr(leaf, "to", None)) else leaf, batch)


def pinned(batch: Any) -> Any:
    return map_leaves(lambda leaf: leaf.pin_memory() if _is_dense(leaf) else leaf, batch)


def on_device(batches: Iterator[Any], device: torch.device) -> Iterator[Any]:
    return _copied_on_the_side(batches, device) if device.type == "cuda" else batches


def _is_dense(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.layout is torch.strided and not leaf.is_nested


def _copied_on_the_side(batches: Iterator[Any], device: torch.device) -> Iterator[Any]:
    """The host runs ahead of the GPU, so a copy on its own stream overlaps the step before it."""
    side = torch.cuda.Stream(device)
    for batch in batches:
        main = torch.cuda.current_stream(device)

        def copy_if_dense(leaf: Any, main: torch.cuda.Stream = main) -> Any:
            if not _is_dense(leaf):
                return leaf
            copied = leaf.to(device, non_blocking=True)
            copied.record_stream(main)  # or its memory could be reused while the step still reads it
            return copied

        with torch.cuda.stream(side):
            batch = map_leaves(copy_if_dense, batch)
        main.wait_stream(side)
        yield moved(batch, device)  # the rest has no record_stream, so it goes on the main stream
