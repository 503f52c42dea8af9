"""Loads batches, in this process or in workers, and brings them to the device."""

import dataclasses
import gc
import multiprocessing
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import DataLoader, Dataset

from launcher.core.nested import INSIDE, walk
from launcher.core.signals import holding_back_stop_signals, ignore_stop_signals
from launcher.core.torch_internals import kill_workers
from launcher.errors import UserError

# A forked worker that collected the parent's garbage could free a CUDA tensor, which aborts it.
os.register_at_fork(after_in_child=gc.freeze)


@contextmanager
def loading(
    load: Callable[[Any], Any], requests: Iterable[Any], workers: int, device: torch.device
) -> Iterator[Iterator[Any]]:
    """What `load` gives for each request, on the device.

    A run that has workers reads every sample in one. A file that a dataset opened in the rank's own process would be
    shared, offset and all, by each worker forked later.
    """
    if workers == 0:
        batches = map(load, requests)
        yield on_device(map(pinned, batches) if device.type == "cuda" else batches, device)
        return
    loader = DataLoader(
        _InWorker(load),
        batch_size=None,
        sampler=requests,
        collate_fn=_Pinnable,
        num_workers=workers,
        worker_init_fn=lambda worker: ignore_stop_signals(),
        multiprocessing_context="fork",  # jobs and datasets need not be picklable
        pin_memory=device.type == "cuda",
        generator=torch.Generator(),  # or starting it would draw from the global one
    )
    others = set(multiprocessing.active_children())
    with holding_back_stop_signals():
        iterator = iter(loader)
    own = set(multiprocessing.active_children()) - others
    try:
        yield on_device(map(_unwrap, iterator), device)
    finally:
        kill_workers(iterator, own)


def load_one(load: Callable[[Any], Any], request: Any, workers: int, device: torch.device) -> Any:
    with loading(load, [request], min(workers, 1), device) as results:
        return next(results)


class _InWorker(Dataset):
    def __init__(self, load: Callable[[Any], Any]) -> None:
        self._load = load

    def __getitem__(self, request: Any) -> Any:
        try:
            return self._load(request)
        except UserError as error:
            return error  # raised by the rank; a worker would bury it in a traceback


class _Pinnable:
    """The loader's own pinning would pass over dataclasses."""

    def __init__(self, batch: Any) -> None:
        self.batch = batch

    def pin_memory(self) -> "_Pinnable":
        return _Pinnable(pinned(self.batch))


def _unwrap(item: _Pinnable) -> Any:
    if isinstance(item.batch, UserError):
        raise item.batch
    return item.batch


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
