"""What a rank logs, summed until its line of metrics is written. It is saved, so a stop changes no line."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from launcher.core.registry import State
from launcher.errors import UserError

METRICS = "metrics"
MAX_ARRIVING = 1024

Sums = dict[str, tuple[float, float]]  # a name's weighted sum, and its weight
Line = tuple[Sums, dict[str, float]]  # what is averaged over the ranks, and what is added up


class Tally:
    """Sums values without waiting for a GPU until they are read."""

    def __init__(self, finite_only: bool = False) -> None:
        self.finite_only = finite_only
        self.sums: Sums = {}
        self.arriving: list[tuple[str, torch.Tensor, float]] = []  # on their way from a GPU, and not yet in the sums
        self._streams: set[torch.cuda.Stream] = set()

    def add(self, values: Mapping[str, Any], weight: float = 1) -> None:
        for name, value in values.items():
            if not isinstance(value, torch.Tensor) or value.numel() != 1:
                self._add(name, value if type(value) is float else as_number(name, value), weight)
            elif not value.is_cuda:
                self._add(name, value.item(), weight)
            else:
                self.arriving.append((name, value.detach().to("cpu", non_blocking=True), weight))
                self._streams.add(torch.cuda.current_stream(value.device))
        if len(self.arriving) > MAX_ARRIVING:
            self.read()

    def read(self) -> Sums:
        while self._streams:
            self._streams.pop().synchronize()
        arrived, self.arriving = self.arriving, []
        for name, value, weight in arrived:
            self._add(name, value.item(), weight)
        return dict(self.sums)

    def take(self) -> Sums:
        """The sums since the last call."""
        sums = self.read()
        self.sums = {}
        return sums

    def note_wait(self, gpu: torch.device) -> None:
        """The host has just waited for that GPU's current stream."""
        self._streams.discard(torch.cuda.current_stream(gpu))
        if not self._streams:
            self.read()

    def _add(self, name: str, value: float, weight: float) -> None:
        amount, total_weight = self.sums.get(name, (0.0, 0.0))
        counts = math.isfinite(value) or not self.finite_only
        self.sums[name] = (amount + value * weight, total_weight + weight) if counts else (amount, total_weight)


class Lines:
    def __init__(self, prefix: str = "", finite_only: bool = False) -> None:
        """`prefix` goes before the names of the means."""
        self._prefix = prefix
        self.means = Tally(finite_only)
        self.values: dict[str, float] = {}  # for the next line, which adds up those of the ranks
        self.ended: dict[int, Line] = {}  # by step, until they are written. It is replaced, and never changed

    def end(self, step: int) -> None:
        """Puts what has been logged so far on that step's line."""
        sums = {self._prefix + name: each for name, each in self.means.take().items()}
        self.put(step, self.values, sums)
        self.values.clear()

    def put(self, step: int, values: dict[str, float], sums: Sums | None = None) -> None:
        if values or sums:
            earlier_sums, earlier_values = self.ended.get(step, ({}, {}))
            self.ended = self.ended | {step: (earlier_sums | (sums or {}), earlier_values | values)}

    def take(self) -> dict[int, Line]:
        ended, self.ended = self.ended, {}
        return ended

    def state(self) -> State:
        parts = {"open": State(self._open, is_copy=True), "ended": State(lambda: self.ended, is_copy=True)}
        return State(lambda: {"open": self._open(), "ended": self.ended}, self._load, is_copy=True, parts=parts)

    def _open(self) -> dict[str, Any]:
        return {"means": self.means.sums.copy(), "arriving": self.means.arriving.copy(), "values": self.values.copy()}

    def _load(self, state: dict[str, Any]) -> None:
        self.means.sums, self.means.arriving = state["open"]["means"], state["open"]["arriving"]
        self.ended = state["ended"]
        self.values.clear()
        self.values.update(state["open"]["values"])


def joined_states(states: list[dict[str, Any]]) -> dict[str, Any]:
    """The saved lines of several ranks, as if one had logged it all."""
    opens = [state["open"] for state in states]
    sums, values = _joined([(each["means"], each["values"]) for each in opens])
    arriving = [value for each in opens for value in each["arriving"]]
    ended = _joined_by_step([state["ended"] for state in states])
    return {"open": {"means": sums, "arriving": arriving, "values": values}, "ended": ended}


def lines_of(ranks: list[dict[int, Line]]) -> dict[int, dict[str, float]]:
    """For each step in order, each name's value over the ranks that have logged it."""
    return {step: means(sums) | values for step, (sums, values) in _joined_by_step(ranks).items()}


def _joined_by_step(ranks: list[dict[int, Line]]) -> dict[int, Line]:
    steps = sorted({step for lines in ranks for step in lines})
    return {step: _joined([lines[step] for lines in ranks if step in lines]) for step in steps}


def _joined(lines: list[Line]) -> Line:
    totals: dict[str, float] = {}
    for _, values in lines:
        totals |= {name: totals.get(name, 0) + value for name, value in values.items()}
    return combine(sums for sums, _ in lines), totals


def combine(parts: Iterable[Sums]) -> Sums:
    total: Sums = {}
    for part in parts:
        for name, (amount, weight) in part.items():
            before = total.get(name, (0.0, 0.0))
            total[name] = before[0] + amount, before[1] + weight
    return total


def means(sums: Sums, prefix: str = "") -> dict[str, float]:
    return {prefix + name: amount / weight for name, (amount, weight) in sums.items() if weight}


def as_number(name: str, value: Any) -> float:
    if not isinstance(value, str | bytes) and math.prod(getattr(value, "shape", ())) == 1:
        try:
            return float(value.item() if hasattr(value, "item") else value)
        except (TypeError, ValueError):
            pass
    what = f"has the shape {tuple(value.shape)}" if getattr(value, "shape", ()) else f"is {value!r:.60}"
    raise UserError(f"{name} {what}, not a single number. Reduce it to one, such as its mean.")
