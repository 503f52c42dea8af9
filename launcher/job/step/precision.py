"""Number formats, and fp16's loss scales."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.nn import functional

from launcher.config.schema import Train
from launcher.core.registry import State
from launcher.core.torch_internals import load_scaler, scaler_state
from launcher.errors import UserError

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}

WHOLE = ""  # in place of a group's name


def set_up_arithmetic(train: Train, device: torch.device) -> None:
    if device.type == "cuda":
        torch.backends.cudnn.benchmark = not train.deterministic
        if train.tf32 is not None:
            torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = train.tf32
    if train.precision != "fp32" and not _supports(train, device):
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else "This CPU"
        other = "fp16 or fp32" if device.type == "cuda" else "fp32"
        raise UserError(f"{name} cannot train in {train.precision}. Set train.precision to {other}.")


def _supports(train: Train, device: torch.device) -> bool:
    if device.type == "cuda":
        return train.precision == "fp16" or torch.cuda.is_bf16_supported(including_emulation=False)
    weight = torch.ones(2, 2, 3, 3, requires_grad=True)
    try:
        with autocast(train, device):
            result = functional.conv2d(torch.ones(2, 2, 4, 4), weight)
        result.sum().backward()
    except RuntimeError:  # some processors have the forward kernels only
        return False
    return True


def autocast(train: Train, device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, _DTYPES[train.precision]) if train.precision in _DTYPES else nullcontext()


class Scalers:
    def __init__(self, names: Iterable[str], train: Train, device: torch.device) -> None:
        self._scalers = {name: torch.amp.GradScaler(device.type) for name in names if train.precision == "fp16"}
        for scaler in self._scalers.values():
            scaler.scale(torch.ones((), device=device))  # sets it up; a rank without weight has no loss to do that

    def of(self, name: str) -> torch.amp.GradScaler | None:
        return self._scalers.get(name)

    def can_shrink(self) -> bool:
        """Whether an overflow may be one on purpose, to find the scale."""
        return bool(self._scalers) and all(scaler.get_scale() > 1 for scaler in self._scalers.values())

    def state(self) -> State:
        return State(self._read, self._load, is_copy=not self._scalers, places_tensors=True)

    def _read(self) -> dict[str, Any] | None:
        states = {name: scaler_state(scaler) for name, scaler in self._scalers.items()}
        return states.get(WHOLE) or states or None

    def _load(self, state: dict[str, Any] | None) -> None:
        for name, scaler in self._scalers.items():
            if state:
                load_scaler(scaler, state if name == WHOLE else state[name])
