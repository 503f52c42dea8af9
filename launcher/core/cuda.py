"""Streams, events and pinned memory: all that the core does only on a GPU."""

import mmap
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import accumulate

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from launcher.config.section import Key
from launcher.core import torch_internals

_ALIGNMENT = 512
_FOR_ALL_GPUS = 1  # cudaHostRegisterPortable


def gpus_of(tensors: Iterable[Tensor]) -> set[torch.device]:
    return {tensor.device for tensor in tensors if tensor.is_cuda}


class Fence:
    """The point that the host has reached in the streams of some GPUs, which may be far behind it."""

    def __init__(self, gpus: Iterable[torch.device]) -> None:
        self.events = {gpu: torch.cuda.current_stream(gpu).record_event() for gpu in gpus}

    def wait(self) -> None:
        for event in self.events.values():
            event.synchronize()

    def is_reached(self) -> bool:
        return all(event.query() for event in self.events.values())


class SideStreams:
    """A stream for each GPU, on which copies run beside the training's kernels, or past a collective that is stuck."""

    def __init__(self) -> None:
        self._streams: dict[torch.device, torch.cuda.Stream] = {}

    def of(self, gpu: torch.device) -> torch.cuda.Stream:
        if gpu not in self._streams:
            # torch hands out its streams in turn, so one of the usual priority may be the very one that NCCL has.
            self._streams[gpu] = torch.cuda.Stream(gpu, priority=-1)
        return self._streams[gpu]

    @contextmanager
    def after(self, fence: Fence) -> Iterator[None]:
        """The work in here follows what came before the fence, and nothing later. It has ended on leaving."""
        with ExitStack() as streams:
            for gpu, event in fence.events.items():
                self.of(gpu).wait_event(event)
                streams.enter_context(torch.cuda.stream(self.of(gpu)))
            yield
        for gpu in fence.events:
            self.of(gpu).synchronize()


class StateCopier:
    """Copies tensors to the CPU, into the same buffers each time, since fresh memory is most of a copy's cost."""

    def __init__(self) -> None:
        self._buffers: dict[Key, Tensor] = {}
        self._streams = SideStreams()

    def copy(self, tensors: Mapping[Key, Tensor], fence: Fence) -> dict[Key, Tensor]:
        """As they are at the fence. It may be called in any thread."""
        dense = {key: each for key, each in tensors.items() if each.layout is torch.strided and not each.is_quantized}
        new = {key: each for key, each in dense.items() if not _is_alike(self._buffers.get(key), each)}
        self._buffers |= _pinned_like({key: each for key, each in new.items() if each.is_cuda})
        self._buffers |= {key: torch.empty_like(each, device="cpu") for key, each in new.items() if not each.is_cuda}
        with self._streams.after(fence):
            return {
                key: self._buffers[key].copy_(each.detach(), non_blocking=each.is_cuda)
                if key in dense
                else each.detach().to("cpu", copy=True)
                for key, each in tensors.items()
            }


def _is_alike(buffer: Tensor | None, tensor: Tensor) -> bool:
    return buffer is not None and buffer.shape == tensor.shape and buffer.dtype == tensor.dtype


def _pinned_like(tensors: Mapping[Key, Tensor]) -> dict[Key, Tensor]:
    """torch would round each block of pinned memory up to a power of two. So these share one of their own size."""
    sizes = [-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for tensor in tensors.values()]
    if not any(sizes):
        return {key: torch.empty_like(tensor, device="cpu") for key, tensor in tensors.items()}
    block, gpu = np.frombuffer(mmap.mmap(-1, sum(sizes)), np.uint8), next(iter(tensors.values())).device
    with torch.cuda.device(gpu):  # or this thread would make a context on the first GPU
        torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(block.ctypes.data, block.nbytes, _FOR_ALL_GPUS))
    weakref.finalize(block, _unpin, block.ctypes.data, gpu).atexit = False
    buffers = {}
    for (key, tensor), start in zip(tensors.items(), accumulate(sizes, initial=0), strict=False):
        like = torch.empty_like(tensor, device="meta")
        flat = torch.from_numpy(
            block[start : start + like.nbytes]
        )  # a storage of its own, since torch.save writes whole ones
        buffers[key] = (
            flat.view(like.dtype).as_strided(like.shape, like.stride())
            if like.numel()
            else torch.empty_like(like, device="cpu")
        )
    return buffers


def _unpin(address: int, gpu: torch.device) -> None:
    with torch.cuda.device(gpu):
        torch.cuda.cudart().cudaHostUnregister(address)


def nccl_error_check(device: torch.device) -> Callable[[], bool]:
    """Tells whether NCCL has lost a peer. Its collectives then never end, and raise nothing."""
    if device.type != "cuda" or not dist.is_initialized() or "nccl" not in dist.get_backend():
        return lambda: False
    return torch_internals.nccl_error_check(device)
