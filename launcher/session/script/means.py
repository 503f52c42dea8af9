"""The values that a script logs, summed until the next line of metrics."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from launcher.errors import UserError

Sums = dict[str, tuple[Any, int]]  # a total, and the number of values in it


class Means:
    def __init__(self) -> None:
        self.sums: Sums = {}

    def add(self, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            total, count = self.sums.get(name, (0.0, 0))
            self.sums[name] = (total + _number(name, value), count + 1)

    def read(self) -> Sums:
        return {name: (float(total), count) for name, (total, count) in self.sums.items()}

    def take(self) -> Sums:
        sums, self.sums = self.read(), {}
        return sums


def means_of(parts: Iterable[Sums]) -> dict[str, float]:
    """Each name's mean over the ranks that have logged it."""
    totals: Sums = {}
    for part in parts:
        for name, (total, count) in part.items():
            earlier_total, earlier_count = totals.get(name, (0.0, 0))
            totals[name] = (earlier_total + total, earlier_count + count)
    return {name: total / count for name, (total, count) in totals.items()}


def _number(name: str, value: Any) -> Any:
    """A tensor on a GPU stays there, since reading it would make the host wait."""
    if name == "step" or not isinstance(name, str):
        raise UserError(f"{name!r} cannot name a logged value. Use any text but 'step', which every line has already.")
    if isinstance(value, torch.Tensor):
        if value.numel() == 1:
            return value.item() if value.is_cpu else value.detach().float().reshape(())
        what = f"a tensor of shape {tuple(value.shape)}"
    elif hasattr(value, "__float__") and getattr(value, "size", 1) == 1 and not isinstance(value, str):
        return float(value.item() if hasattr(value, "item") else value)
    else:
        what = f"a {type(value).__name__}"
    raise UserError(f"The logged value {name!r} is {what}. Log single numbers, such as a mean.")
