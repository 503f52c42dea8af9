"""A crossroads and its map. Points are complex numbers, in metres from its centre.

Everything is laid out for the arm on which traffic arrives along +x, keeping right, and turned for the other three.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from jobs.occupancy_flow.womd.scene import Road

ARMS = np.array([1, 1j, -1, -1j])
LEFT, STRAIGHT, RIGHT = 1, 0, -1
ARM_METERS = 110.0
STOP_LINE = -4.0  # Along a route, from the junction's edge. The crosswalk lies between the two.
_LANE_METERS = 3.6


@dataclass(frozen=True)
class Junction:
    """Without `signals`, arms 1 and 3 have stop signs."""

    lanes: int
    signals: bool

    @property
    def offsets(self) -> np.ndarray:
        """How far to the right of the centre line each lane runs."""
        return (np.arange(self.lanes) + 0.5) * _LANE_METERS

    @property
    def bike_offset(self) -> float:
        return self.lanes * _LANE_METERS + 0.9

    @property
    def kerb(self) -> float:
        """Beyond the bike lane and a strip for parking."""
        return self.bike_offset + 3.3

    @property
    def half_size(self) -> float:
        return self.kerb + 2

    def turn_length(self, offset: np.ndarray | float, turn: np.ndarray | int) -> np.ndarray:
        return np.where(turn == STRAIGHT, 2 * self.half_size, (self.half_size + turn * offset) * np.pi / 2)

    def route(
        self, offset: np.ndarray | float, turn: np.ndarray | int, along: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The points and unit headings `along` metres past the junction's edge. A turn is a quarter circle."""
        radius = self.half_size + turn * offset
        in_turn = along.clip(0, self.turn_length(offset, turn)) * abs(turn)
        heading = np.exp(1j * turn * in_turn / radius)
        arc = (heading - 1) * radius * -1j * turn
        return -self.half_size - 1j * offset + arc + (along - in_turn) * np.where(along > 0, heading, 1), heading

    def features(self) -> Iterator[tuple[Road, np.ndarray]]:
        for number, arm in enumerate(ARMS):
            for kind, points in self._arm_features(number):
                yield kind, points * arm

    def _arm_features(self, number: int) -> Iterator[tuple[Road, np.ndarray]]:
        def line(offset: float, turn: int, start: float, end: float) -> np.ndarray:
            return self.route(offset, turn, np.linspace(start, end, int(end - start) // 2 + 2))[0]

        def box(start: float, end: float, left: float, right: float) -> np.ndarray:
            return np.array([start, end, end, start]) - self.half_size - 1j * np.array([left, left, right, right])

        through = (-ARM_METERS, 2 * self.half_size + ARM_METERS)
        for offset in self.offsets:
            yield Road.SURFACE_STREET, line(offset, STRAIGHT, *through)
        yield Road.BIKE_LANE, line(self.bike_offset, STRAIGHT, *through)
        for offset, turn in ((self.offsets[0], LEFT), (self.offsets[-1], RIGHT)):
            yield Road.SURFACE_STREET, line(offset, turn, 0, float(self.turn_length(offset, turn)))
        yield Road.SOLID_DOUBLE_YELLOW, line(0, STRAIGHT, -ARM_METERS, STOP_LINE)
        for lane in range(1, self.lanes + 1):
            kind = Road.SOLID_WHITE if lane == self.lanes else Road.BROKEN_WHITE
            for side in (-1, 1):
                yield kind, line(side * lane * _LANE_METERS, STRAIGHT, -ARM_METERS, STOP_LINE)
        yield Road.BOUNDARY, line(self.kerb, RIGHT, -ARM_METERS, float(self.turn_length(self.kerb, RIGHT)) + ARM_METERS)
        yield Road.CROSSWALK, box(STOP_LINE + 0.7, -0.3, -self.kerb, self.kerb)
        yield Road.DRIVEWAY, box(-30 - 7 * number, -25 - 7 * number, self.kerb, self.kerb + 5)
        if not self.signals and number % 2:
            yield Road.STOP_SIGN, self.route(self.kerb, STRAIGHT, np.array([STOP_LINE]))[0]
            yield Road.SPEED_BUMP, box(-24, -22.5, -self.bike_offset, self.bike_offset)
