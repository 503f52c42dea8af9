"""fp16's loss scales: one for a job's summed loss, or one for each group that it updates itself."""

from collections.abc import Iterable
from typing import Any

import torch

from launcher.config.schema import Train
from launcher.core.registry import State
from launcher.core.torch_internals import load_scaler, scaler_state

WHOLE = ""  # in place of a group's name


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
