"""Every call into torch that has no public way. tests/training/test_internals.py fails when one of them changes."""

import ctypes
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd import profiler
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

_STATE_DICT_METHODS = ("state_dict", "_save_to_state_dict", "get_extra_state")
_STEP_WITH_HOOKS = torch.optim.Optimizer.profile_hook_step(print).__code__
_MODULE_HOOKS = attrgetter("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_PARAMETER_HOOKS = attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")


def is_sharded(value: Any) -> bool:
    """Without the second that importing DTensor takes."""
    return isinstance(value, Tensor) and hasattr(value, "device_mesh")


def own_part(tensor: Any) -> Tensor:
    """This rank's values of a tensor, which share its memory."""
    return tensor._local_tensor.detach() if is_sharded(tensor) else tensor


def place_of_shard(tensor: Any) -> tuple[torch.Size, torch.Size]:
    """Where this rank's values start in the whole tensor, and their shape."""
    [chunk] = tensor.__create_chunk_list__()
    return chunk.offsets, chunk.sizes


def place_in_file(name: str, start: int, length: int) -> Any:
    """As torch's reader of sharded checkpoints expects it."""
    from torch.distributed.checkpoint.filesystem import _StorageInfo  # slow to import

    return _StorageInfo(name, start, length)


def scale_and_check(tensors: list[Tensor], factor: Tensor, is_bad: Tensor) -> None:
    """Multiplies dense float32 tensors by `factor`, and sets `is_bad` to 1 if a value is not finite.

    It is GradScaler's own check: one kernel for all tensors, with the answer left on the device.
    """
    torch._amp_foreach_non_finite_check_and_unscale_(tensors, is_bad, factor)


def skip_update_if(optimizer: torch.optim.Optimizer, condition: Tensor) -> None:
    """Has a fused optimizer's next step change nothing where `condition` is 1, as GradScaler does."""
    vars(optimizer).update(found_inf=condition, grad_scale=None)


def step_quickly(optimizer: Any) -> None:
    """As `optimizer.step()`. That names itself for a profiler even while none runs, which takes 3% of a small step."""
    step = type(optimizer).step
    has_own_hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    is_watched = has_own_hooks or _global_optimizer_pre_hooks or _global_optimizer_post_hooks
    if is_watched or profiler._is_profiler_enabled or step.__code__ is not _STEP_WITH_HOOKS:
        optimizer.step()
    else:
        optimizer._opt_called = True  # as a schedule's wrapper notes it
        step.__wrapped__(optimizer)


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(list(map(own_part, targets)), list(map(own_part, sources)))


def lerp_all(targets: list[Tensor], ends: list[Tensor], weight: float) -> None:
    if targets:
        torch._foreach_lerp_(list(map(own_part, targets)), list(map(own_part, ends)), weight)


def version_of(tensor: Tensor) -> int:
    """Grows with each change in place."""
    return 0 if tensor.is_inference() else tensor._version


def extent_of(generator: torch.Generator) -> tuple[int, int]:
    """The address and size of the memory that has all of a CPU generator's state."""
    address = generator._cdata  # type: ignore[attr-defined]
    return address, ctypes.CDLL(None).malloc_usable_size(ctypes.c_void_p(address))


def dropout_state_behind(output: Tensor) -> Tensor | None:
    """Of the RNN that has made it, if that was cuDNN's."""
    return getattr(output.grad_fn, "_saved_dropout_state", None)


def stored_values(sparse: Tensor) -> Tensor:
    """The public `values()` refuses a tensor that is not coalesced."""
    return sparse._values()


def stored_count(sparse: Tensor) -> int:
    return sparse._nnz()


def is_flattened(parameter: Tensor) -> bool:
    """By the first FSDP, whose state dict is a collective."""
    return hasattr(parameter, "_fsdp_flattened") or hasattr(parameter, "_is_flat_param")


def saved_buffers(root: nn.Module) -> dict[str, tuple[nn.Module, str]]:
    """The module and attribute of each buffer that a state dict holds, by its key there."""
    return {
        f"{path}.{name}".removeprefix("."): (module, name)
        for path, module in root.named_modules(remove_duplicate=False)
        for name, _ in module.named_buffers(recurse=False, remove_duplicate=False)
        if name not in module._non_persistent_buffers_set
    }


def constant_tables(root: nn.Module) -> set[str]:
    """The names of masks and tables of indices that are not saved, which ranks need not keep sending each other."""
    saved = saved_buffers(root)
    return {
        name
        for name, buffer in root.named_buffers(remove_duplicate=False)
        if name not in saved and not (buffer.is_floating_point() or buffer.is_complex()) and buffer.numel() >= 1024
    }


def keep_from_ddp(root: nn.Module, names: Iterable[str]) -> None:
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(root, list(names))


def hooks_of(module: nn.Module) -> list[Any]:
    """On it and on its own parameters."""
    found = *_MODULE_HOOKS(module), *_hooks_on(filter(torch.is_tensor, module._parameters.values()))
    return [hook for hooks in found for hook in hooks.values()]


def structure_of(modules: list[nn.Module]) -> tuple[list[Any], Callable[[], list[int]]]:
    """The dicts of their children and hooks, and a quick count of the hooks on their parameters."""
    parameters = [each for module in modules for each in module._parameters.values() if each is not None]
    dicts = [each for module in modules for each in (module._modules, *_MODULE_HOOKS(module))]
    return dicts, lambda: [*map(len, _hooks_on(parameters))]


def _hooks_on(parameters: Iterable[Any]) -> Iterator[Any]:
    return filter(None, chain.from_iterable(map(_PARAMETER_HOOKS, parameters)))


def registries(root: nn.Module) -> list[dict[str, Any]]:
    """The dicts in which modules keep their children and parameters. Counting these is far faster than a walk."""
    return [each for module in root.modules() for each in (module._modules, module._parameters) if each]


def containers_of_module(root: nn.Module) -> list[Iterable[Any]] | None:
    """Live views of all that its state dict is made of. None if it has code of its own for that."""
    modules = list(root.modules())
    for module in modules:
        has_methods = any(getattr(type(module), name) is not getattr(nn.Module, name) for name in _STATE_DICT_METHODS)
        if has_methods or module._state_dict_hooks or module._state_dict_pre_hooks:
            return None
    return [each.values() for module in modules for each in (module._modules, module._parameters, module._buffers)]


def has_usual_state(optimizer: torch.optim.Optimizer) -> bool:
    """Whether its state dict is made of `state` and `param_groups` alone."""
    if type(optimizer).state_dict is not torch.optim.Optimizer.state_dict:
        return False
    return not (optimizer._optimizer_state_dict_pre_hooks or optimizer._optimizer_state_dict_post_hooks)


def scaler_state(scaler: torch.amp.GradScaler) -> dict[str, Any]:
    """Its state dict, with tensors for the two numbers that are on the device: reading those makes the host wait."""
    if not scaler.is_enabled() or scaler._scale is None or scaler._scale.is_cpu:
        return scaler.state_dict()
    names = ("growth_factor", "backoff_factor", "growth_interval")
    settings = {name: getattr(scaler, f"_{name}") for name in names}
    return {"scale": scaler._scale, **settings, "_growth_tracker": scaler._growth_tracker}


def load_scaler(scaler: torch.amp.GradScaler, state: dict[str, Any]) -> None:
    scaler.load_state_dict({name: each.item() if isinstance(each, Tensor) else each for name, each in state.items()})


def has_started(loader: Any) -> bool:
    """Asking a StatefulDataLoader for its state before that would start it, and so draw its seeds too early."""
    return getattr(loader, "_iterator", True) is not None or getattr(loader, "next_iter_state", True) is not None


def nccl_error_check(device: torch.device) -> Callable[[], bool]:
    """torch notes NCCL's error at once, a minute before its watchdog would abort the process."""

    def has_error() -> bool:
        group: Any = dist.group.WORLD  # a script may destroy it at any time
        return group is not None and group._get_backend(device).get_error().name != "SUCCESS"

    return has_error


def has_reduced_all(ddp: DistributedDataParallel) -> bool:
    """Whether the backward pass has reached every parameter. DDP itself objects only after the update."""
    try:
        ddp._check_reducer_finalized()
    except RuntimeError:
        return False
    return True


def kill_workers(iterator: Any, workers: Iterable[Any]) -> None:
    """Ends a DataLoader's workers at once. torch would wait five seconds for each busy one, and then send TERM."""
    for worker in workers:
        worker.join = lambda timeout=None, join=worker.join: join(0.05)
        worker.terminate = worker.kill
    iterator._shutdown_workers()
