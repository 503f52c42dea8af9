"""The values that a script logs, summed until the next line of metrics."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from launcher.errors import UserError

Sums = dict[str, tuple[Any, int]]  # a total, and the number of values in it


class Means:
    def __init__(self) -> None:
        self.sums: Sums = {}  # since the last line
        self._lines: dict[int, Sums] = {}  # by step, until they are written

    @property
    def has_lines(self) -> bool:
        return bool(self._lines)

    def add(self, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            total, count = self.sums.get(name, (0.0, 0))
            self.sums[name] = (total + _number(name, value), count + 1)

    def end_line(self, step: int) -> None:
        if self.sums:
            self._lines.setdefault(step, {}).update(self.sums)
            self.sums = {}

    def put(self, step: int, values: Mapping[str, Any]) -> None:
        """Puts values on a step's line as they are."""
        if values:
            self._lines.setdefault(step, {}).update({name: (_number(name, value), 1) for name, value in values.items()})

    def take_lines(self) -> dict[int, Sums]:
        lines, self._lines = self._lines, {}
        return {step: as_floats(sums) for step, sums in lines.items()}


def as_floats(sums: Sums) -> Sums:
    return {name: (float(total), count) for name, (total, count) in sums.items()}


def means_of(ranks: Iterable[dict[int, Sums]]) -> dict[int, dict[str, float]]:
    """For each step in order, each name's mean over the ranks that have logged it."""
    totals: dict[int, Sums] = {}
    for lines in ranks:
        for step, sums in lines.items():
            for name, (total, count) in sums.items():
                earlier_total, earlier_count = totals.setdefault(step, {}).get(name, (0.0, 0))
                totals[step][name] = (earlier_total + total, earlier_count + count)
    return {step: {name: total / count for name, (total, count) in totals[step].items()} for step in sorted(totals)}


def _number(name: str, value: Any) -> Any:
    """Checks that a value is one number. A GPU's tensor stays there, since reading it would make the host wait."""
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
