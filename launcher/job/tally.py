"""Averages values over samples and ranks, without waiting for the device until they are read."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from launcher.errors import UserError

Sums = dict[str, list[float]]  # a name's weighted sum, and its weight


class Tally:
    def __init__(self, finite_only: bool = False) -> None:
        self.finite_only = finite_only
        self.sums: Sums = {}
        self._on_device: list[tuple[str, torch.Tensor, float]] = []  # not yet in the sums

    def add(self, values: Mapping[str, Any], weight: float) -> None:
        for name, value in values.items():
            if not isinstance(value, torch.Tensor) or value.numel() != 1:
                self._add(name, value if type(value) is float else as_number(name, value), weight)
            elif value.is_cpu:
                self._add(name, value.item(), weight)
            else:
                self._on_device.append((name, value.detach().reshape(()).to(torch.float32, copy=True), weight))

    def read(self) -> Sums:
        waiting, self._on_device = self._on_device, []
        fetched = torch.stack([value for _, value, _ in waiting]).tolist() if waiting else []
        for (name, _, weight), value in zip(waiting, fetched, strict=True):
            self._add(name, value, weight)
        return dict(self.sums)

    def take(self) -> Sums:
        """The sums since the last call."""
        sums = self.read()
        self.sums = {}
        return sums

    def copy(self) -> "Tally":
        other = Tally(self.finite_only)
        other.sums, other._on_device = dict(self.sums), list(self._on_device)
        return other

    def _add(self, name: str, value: float, weight: float) -> None:
        amount, total_weight = self.sums.get(name, (0.0, 0.0))
        counts = math.isfinite(value) or not self.finite_only
        self.sums[name] = [amount + value * weight, total_weight + weight] if counts else [amount, total_weight]


def combine(parts: Iterable[Sums]) -> Sums:
    total: Sums = {}
    for part in parts:
        for name, (amount, weight) in part.items():
            before = total.get(name, [0.0, 0.0])
            total[name] = [before[0] + amount, before[1] + weight]
    return total


def means(sums: Sums, prefix: str) -> dict[str, float]:
    return {prefix + name: amount / weight for name, (amount, weight) in sums.items() if weight}


def as_number(name: str, value: Any) -> float:
    if not isinstance(value, str | bytes) and math.prod(getattr(value, "shape", ())) == 1:
        try:
            return float(value.item() if hasattr(value, "item") else value)
        except (TypeError, ValueError):
            pass
    what = f"has the shape {tuple(value.shape)}" if getattr(value, "shape", ()) else f"is {value!r:.60}"
    raise UserError(f"{name} {what}, not a single number. Reduce it to one, such as its mean.")
