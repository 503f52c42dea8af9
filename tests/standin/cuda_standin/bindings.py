"""What a CUDA build has in `torch._C`, so that the Python of `torch.cuda` runs unchanged."""

import ctypes
import sys
from pathlib import Path
from types import SimpleNamespace

from cuda_standin.native import library

_CUDA = 1  # c10::DeviceType
_WRAP_GENERATOR = "_Z17THPGenerator_WrapRKN2at9GeneratorE"  # THPGenerator_Wrap(const at::Generator&)
_NO_MEMORY = {"all": {"allocated": 0, "freed": 0, "current": 0, "peak": 0}}


def provide(extension):
    class StreamBase(extension.Stream):
        def __new__(cls, priority=0, **existing):
            if existing:
                return super().__new__(cls, **existing)
            return super().__new__(cls, f"cuda:{library.standin_device()}", priority=priority)

        @property
        def cuda_stream(self):
            return self.stream_id

    class EventBase(extension.Event):
        def __new__(cls, external=False, **options):
            return super().__new__(cls, "cuda", **options)

    vars(extension).update(
        _has_cuda=True,
        _cudart=SimpleNamespace(cudaHostRegister=_pin, cudaHostUnregister=_unpin, cudaError=SimpleNamespace(success=0)),
        _CudaStreamBase=StreamBase,
        _CudaEventBase=EventBase,
        _CUDAGraph=type("_CUDAGraph", (), {}),
        _graph_pool_handle=None,
        _nccl_version=lambda: 2 << 32 | 28 << 16,
        _nccl_version_suffix=lambda: b"",
        _cuda_init=_initialize,
        _cuda_isInBadFork=lambda: bool(library.standin_is_bad_fork()),
        _cuda_getArchFlags=lambda: "sm_90",
        _cuda_getDeviceCount=lambda: library.standin_device_count(),
        _cuda_getDevice=lambda: library.standin_device(),
        _cuda_setDevice=_set_device,
        _cuda_exchangeDevice=_exchange_device,
        _cuda_maybeExchangeDevice=_exchange_device,
        _cuda_getCurrentStream=lambda index: (library.standin_stream(), index, _CUDA),
        _cuda_getCurrentRawStream=lambda index: library.standin_stream(),
        _cuda_getDefaultStream=lambda index: (0, index, _CUDA),
        _cuda_setStream=lambda stream_id, device_index, device_type: library.standin_set_stream(stream_id),
        _cuda_isCurrentStreamCapturing=lambda: False,
        _cuda_synchronize=lambda: extension._accelerator_synchronizeDevice(library.standin_device()),
        _cuda_get_sync_debug_mode=lambda: library.standin_sync_debug_mode(),
        _cuda_set_sync_debug_mode=lambda mode: library.standin_set_sync_debug_mode(mode),
        _cuda_emptyCache=lambda: None,
        _cuda_resetPeakMemoryStats=lambda index: None,
        _cuda_memoryStats=lambda index: {"allocated_bytes": _NO_MEMORY, "reserved_bytes": _NO_MEMORY},
    )


def _initialize():
    if not (count := library.standin_device_count()):
        raise RuntimeError("No CUDA GPUs are available")
    library.standin_initialize()
    cuda = sys.modules["torch.cuda"]
    wrap = ctypes.PyDLL(str(Path(cuda.__file__).parents[1] / "lib" / "libtorch_python.so"))[_WRAP_GENERATOR]
    wrap.restype, wrap.argtypes = ctypes.py_object, [ctypes.c_void_p]
    cuda.default_generators = tuple(wrap(library.standin_generator(index)) for index in range(count))
    cuda._get_device_properties = lambda index: SimpleNamespace(
        name="Stand-in", major=9, minor=0, total_memory=2**36, multi_processor_count=132, uuid=index
    )


def _set_device(index):
    sys.modules["torch.cuda"]._lazy_init()
    if index >= library.standin_device_count():  # ctypes could not pass the library's exception on
        raise RuntimeError("CUDA error: invalid device ordinal")
    library.standin_make_context(index)
    library.standin_set_device(index)


def _exchange_device(index):
    if index < 0:
        return -1
    before = library.standin_device()
    library.standin_set_device(index)
    return before


def _pin(address, size, flags):
    library.standin_pin(address, size)
    return 0


def _unpin(address):
    library.standin_unpin(address)
    return 0
