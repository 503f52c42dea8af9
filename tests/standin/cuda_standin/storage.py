"""The methods of a storage whose CUDA branch a CPU build leaves out."""

import torch

_to, _clone, _resize = torch.storage._to, torch.UntypedStorage.clone, torch.UntypedStorage.resize_


def install():
    torch.storage._to, torch.UntypedStorage.clone, torch.UntypedStorage.resize_ = to, clone, resize


def to(storage, device, non_blocking=False):
    if device.type != "cuda":
        return _to(storage, device, non_blocking)
    return storage if storage.device == device else _empty(device, storage.size()).copy_(storage)


def clone(storage):
    return _empty(storage.device, storage.size()).copy_(storage) if storage.is_cuda else _clone(storage)


def resize(storage, size):
    """It does not keep the values. FSDP frees and allocates so, and needs none."""
    if not storage.is_cuda:
        return _resize(storage, size)
    storage._swap_data_ptr_(_empty(storage.device, 0))  # one of the two must be empty
    storage._swap_data_ptr_(_empty(storage.device, size))
    return storage


def _empty(device, size):
    return torch.empty(size, dtype=torch.uint8, device=device).untyped_storage()
