"""Every call into torch that has no public way. tests/training/test_internals.py fails when one of them changes."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from launcher.job.sharding.tensors import own_part


def scale_and_check(tensors: list[Tensor], factor: Tensor, is_bad: Tensor) -> None:
    """Multiplies dense float32 tensors by `factor`, and sets `is_bad` to 1 if a value is not finite.

    It is GradScaler's own check: one kernel for all tensors, with the answer left on the device.
    """
    torch._amp_foreach_non_finite_check_and_unscale_(tensors, is_bad, factor)


def skip_update_if(optimizer: torch.optim.Optimizer, condition: Tensor) -> None:
    """Has a fused optimizer's next step change nothing where `condition` is 1, as GradScaler does."""
    vars(optimizer).update(found_inf=condition, grad_scale=None)


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(list(map(own_part, targets)), list(map(own_part, sources)))


def lerp_all(targets: list[Tensor], ends: list[Tensor], weight: float) -> None:
    if targets:
        torch._foreach_lerp_(list(map(own_part, targets)), list(map(own_part, ends)), weight)


def version_of(tensor: Tensor) -> int:
    """Grows with each change in place."""
    return 0 if tensor.is_inference() else tensor._version


def stored_values(sparse: Tensor) -> Tensor:
    """The public `values()` refuses a tensor that is not coalesced."""
    return sparse._values()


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


def registries(root: nn.Module) -> list[dict[str, Any]]:
    """The dicts in which modules keep their children and parameters. Counting these is far faster than a walk."""
    return [each for module in root.modules() for each in (module._modules, module._parameters) if each]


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
