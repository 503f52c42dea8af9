"""Loads batches, in this process or in workers, and brings them to the device."""

import gc
import multiprocessing
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from launcher.core.signals import holding_back_stop_signals, ignore_stop_signals
from launcher.core.torch_internals import kill_workers
from launcher.errors import UserError
from launcher.job.data.transfer import on_device, pinned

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
