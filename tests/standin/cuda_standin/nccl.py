"""The `nccl` backend, with its watchdog. gloo carries the values, and csrc/collectives.h gives them NCCL's order."""

import os
import sys
import threading
import time
import weakref
from contextlib import suppress
from datetime import timedelta

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as extension
from torch.distributed import distributed_c10d as c10d

from cuda_standin.native import library, log

_ABORTING_MODES = ("1", "3")  # of TORCH_NCCL_ASYNC_ERROR_HANDLING, whose default is 3

_START_TIME = time.time()
_backends = weakref.WeakKeyDictionary()  # by group, which would not keep the Python half of its backend alive
_register_backend, _all_reduce = dist.ProcessGroup._register_backend, dist.all_reduce
_object_to_tensor = c10d._object_to_tensor


class ProcessGroupNCCL(extension.ProcessGroupGloo):
    class Options:
        def __init__(self, is_high_priority_stream=False):
            self.is_high_priority_stream = is_high_priority_stream

    def __init__(self, store, rank, size, options):
        super().__init__(store, rank, size, timeout=options._timeout)
        self.group_name = options.group_name
        self._error = extension.ErrorType.SUCCESS
        # torch reads it when it makes the group, and never again.
        mode = os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", os.environ.get("NCCL_ASYNC_ERROR_HANDLING", "3"))
        self._watchdog_aborts = mode in _ABORTING_MODES
        log("group", f"deterministic={torch.are_deterministic_algorithms_enabled()}")
        log("watchdog", mode)

    def get_error(self):
        return self._error

    def _lose_connection(self):
        self._error = extension.ErrorType.COMM_ERROR
        if self._watchdog_aborts:
            timer = threading.Timer(float(os.environ.get("STANDIN_WATCHDOG", 60)), _abort)
            timer.daemon = True
            timer.start()


def install():
    extension.ProcessGroupNCCL = c10d.ProcessGroupNCCL = dist.ProcessGroupNCCL = ProcessGroupNCCL
    c10d._NCCL_AVAILABLE, c10d.default_pg_nccl_timeout = True, timedelta(minutes=10)
    dist.ProcessGroup._register_backend = register_backend
    dist.all_reduce, c10d._object_to_tensor = all_reduce, object_to_tensor
    extension.Logger.set_runtime_stats_and_log = lambda logger: None  # DDP's, which needs CUDA's timer


def register_backend(group, device, kind, backend):
    _register_backend(group, device, kind, backend)
    if isinstance(backend, ProcessGroupNCCL):
        _backends[group] = backend
        library.standin_new_group(backend.group_name.encode(), group.bound_device_id is not None)


def all_reduce(tensor, op=dist.ReduceOp.SUM, group=None, async_op=False):
    """NCCL has a mean of integers, and gloo has not."""
    if op != dist.ReduceOp.AVG or tensor.is_floating_point() or not tensor.is_cuda or async_op:
        return _all_reduce(tensor, op, group, async_op)
    _all_reduce(tensor, group=group)
    tensor //= dist.get_world_size(group)
    return None


def object_to_tensor(value, device, group):
    if torch.device(device).type == "cuda":
        log("pickle", type(value).__name__)
    return _object_to_tensor(value, device, group)


def are_peers_stalled():
    return _has_test_said("stalled") or _has_test_said("cut")


def on_event(kind, group_name):
    if kind == "peer-lost" or (kind == "peer-stalled" and _has_test_said("cut")):
        for backend in list(_backends.values()):
            if backend.group_name == group_name:
                backend._lose_connection()


def _has_test_said(word):
    """To this process: the ranks of a later attempt are not meant."""
    with suppress(KeyError, FileNotFoundError):
        return os.path.getmtime(f"{os.environ['STANDIN_LOG']}/{word}") > _START_TIME
    return False


def _abort():
    print(
        "[PG ID 0] Process group watchdog thread terminated with exception: NCCL error: remote process exited or "
        "there was a network error",
        file=sys.stderr,
        flush=True,
    )
    os.abort()
