"""Averages values over samples and ranks, without waiting for the device until they are read."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from launcher.errors import UserError

Sums = dict[str, list[float]]  # a name's weighted sum, and its weight


class Tally:
    def __init__(self, finite_only: bool = False) -> None:
        self.finite_only = finite_only
        self._values: defaultdict[str, list[tuple[Any, float]]] = defaultdict(list)

    def add(self, values: Mapping[str, Any], weight: float) -> None:
        for name, value in values.items():
            if isinstance(value, torch.Tensor) and value.numel() == 1:
                value = value.item() if value.is_cpu else value.detach().reshape(()).to(torch.float32, copy=True)
            elif type(value) is not float:
                value = as_number(name, value)
            self._values[name].append((value, weight))

    def take(self) -> Sums:
        """The sums since the last call."""
        sums = {}
        for name, entries in self._values.items():
            on_device = [value for value, _ in entries if isinstance(value, torch.Tensor)]
            fetched = iter(torch.stack(on_device).tolist() if on_device else ())
            pairs = [(next(fetched) if isinstance(value, torch.Tensor) else value, weight) for value, weight in entries]
            if self.finite_only:
                pairs = [pair for pair in pairs if math.isfinite(pair[0])]
            sums[name] = [sum(value * weight for value, weight in pairs), sum(weight for _, weight in pairs)]
        self._values.clear()
        return sums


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
