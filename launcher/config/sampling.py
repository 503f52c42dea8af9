"""The distributions of `--sweep`, and the points that `--samples` draws from them."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from launcher.errors import UserError, suggestion

KINDS = ("uniform", "loguniform", "randint", "lograndint")
DIGITS = 5  # that a sample has, beyond those that its bounds share
MAX_DRAWS = 2**17  # in search of points that differ

_CALL = re.compile(r"\s*(\w+)\((.*)\)\s*")


class Distribution(NamedTuple):
    kind: str
    low: float
    high: float

    @property
    def is_whole(self) -> bool:
        return self.kind.endswith("int")

    def at(self, fraction: float) -> int | float:
        """The value that has this fraction of the distribution below it."""
        low, high = self.low, self.high + self.is_whole
        if self.kind.startswith("log"):
            value = math.exp(math.log(low) * (1 - fraction) + math.log(high) * fraction)
        else:
            value = low * (1 - fraction) + high * fraction
        if self.is_whole:
            return int(min(max(math.floor(value), self.low), self.high))
        shared = max(0, math.ceil(math.log10(max(abs(low), abs(high)) / (high - low) / 2)))
        return min(max(float(f"{value:.{DIGITS + shared}g}"), low), high)


def read_distribution(key: str, text: str, is_sampled: bool) -> Distribution | None:
    """None for plain values. One that only looks like a call, such as `Resize(224)`, is plain in a grid."""
    match = _CALL.fullmatch(text)
    names = re.findall(r"(?:^|,)\s*(\w+)\(", text)
    if not set(names) & set(KINDS):
        if match and len(names) == 1 and (is_sampled or "," in match[2]):
            hint = suggestion(match[1], KINDS)
            raise UserError(
                f"--sweep {key}: there is no distribution {match[1]!r}. {hint} Put a plain value in quotes."
            )
        return None
    try:
        low, high = map(float, (match[2] if match else "").split(","))
    except ValueError:
        kind = next(name for name in names if name in KINDS)
        raise UserError(f"--sweep {key}={text}: write one distribution of two numbers, as {kind}(LOW,HIGH).") from None
    distribution = Distribution(names[0], low, high)
    if problem := _problem(distribution):
        raise UserError(f"--sweep {key}={text}: {problem}")
    return distribution


def _problem(distribution: Distribution) -> str | None:
    kind, low, high = distribution
    if not math.isfinite(high - low):
        return "give finite bounds."
    if low >= high:
        return "the first bound must be below the second. Swap them, or give a plain value."
    if kind.startswith("log") and low <= 0:
        return f"a logarithm needs bounds above 0. Raise the first, or use {kind.removeprefix('log')}."
    if distribution.is_whole and not (low.is_integer() and high.is_integer()):
        return f"give whole numbers, or use {kind.replace('randint', 'uniform')}."
    return None


def draw(axes: Sequence[Distribution], count: int, seed: int = 0) -> list[tuple[float, ...]]:
    """The first points of a scrambled Sobol sequence that differ from each other. A larger count only adds to them."""
    points: dict[tuple[float, ...], None] = {}
    for fractions in _sobol(len(axes), seed):
        points[tuple(axis.at(fraction) for axis, fraction in zip(axes, fractions, strict=True))] = None
        if len(points) == count:
            return list(points)
    raise UserError(f"--samples {count}: only {len(points):,} different runs were found. Ask for fewer, or sweep more.")


def _sobol(dimensions: int, seed: int) -> Iterator[list[float]]:
    from scipy.stats import qmc  # type: ignore[import-untyped]  # slow to import

    sequence = qmc.Sobol(dimensions, rng=seed)
    while sequence.num_generated < MAX_DRAWS:
        yield from sequence.random(1024).tolist()
