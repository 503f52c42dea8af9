"""The stand-in's side in Python. Its environment imports this at each start, so it waits for torch to be imported."""

import sys
from importlib.machinery import PathFinder

WAITS = ("synchronize", "wait_stream", "wait_event", "record_stream")  # the calls that order a GPU's work


def install():
    if not any(isinstance(finder, _TorchFinder) for finder in sys.meta_path):  # Python reads a .pth file twice
        sys.meta_path.insert(0, _TorchFinder())


def mark():
    """Logs an event with the number of kernels, and of copies within a device, that this process has launched."""
    from cuda_standin import native

    native.log("mark", str(native.library.standin_launched_kernels()))


class _TorchFinder:
    """Steps in twice while torch is imported: around its extension module, and at the end."""

    def find_spec(self, name, path, target=None):
        if name not in ("torch", "torch._C") or not (spec := PathFinder.find_spec(name, path)):
            return None
        if name == "torch._C":
            from cuda_standin import bindings  # it loads the library, before torch first asks for its CUDA hooks

            finish = bindings.provide
        else:
            finish = _start
        execute = spec.loader.exec_module

        def execute_and_finish(module):
            execute(module)
            finish(module)

        spec.loader.exec_module = execute_and_finish
        return spec


def _start(torch):
    from cuda_standin import kernels, mutation, native, nccl, storage

    native.start(nccl.on_event, nccl.are_peers_stalled)
    torch.cuda._device_count_nvml = lambda: -1  # so that torch asks the runtime
    kernels.register()
    storage.install()
    nccl.install()
    mutation.install()
