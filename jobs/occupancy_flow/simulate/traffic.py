"""Who moves where at a junction: drivers and cyclists who follow, stop and turn, parked cars and pedestrians."""

from typing import NamedTuple

import numpy as np

from jobs.occupancy_flow.simulate.junction import ARMS, LEFT, RIGHT, STOP_LINE, STRAIGHT, Junction
from jobs.occupancy_flow.womd.scene import AGENT_TYPES

STEPS, CURRENT, STEP_SECONDS = 91, 10, 0.1
STOP, CAUTION, GO = 4, 5, 6  # WOMD's light states.
_WARM_UP_STEPS = 30  # Before the scene starts, so that queues have begun to form.
_TURN_SPEED = 5.5
_BRAKING = 2.5
_ACCELERATION = 2.0


class Agents(NamedTuple):
    """`position` and `heading` are complex [agents, steps]; the rest are [agents]."""

    position: np.ndarray
    heading: np.ndarray
    length: np.ndarray
    width: np.ndarray
    type: np.ndarray


class Signals:
    """Green goes to opposite arms together, with no left turns, or to one arm at a time."""

    def __init__(self, junction: Junction, rng: np.random.Generator) -> None:
        self.phases = 4 if junction.signals and rng.random() < 0.4 else 2
        phase_steps = rng.integers(120, 200)
        clock = np.arange(-_WARM_UP_STEPS, STEPS) + rng.integers(self.phases * phase_steps)
        remaining = phase_steps - clock % phase_steps
        state = np.select([remaining > 40, remaining > 15], [GO, CAUTION], STOP)
        served = (clock // phase_steps - np.arange(len(ARMS))[:, None]) % self.phases == 0
        self._states = np.where(served, state, STOP)

    def at(self, step: int) -> np.ndarray:
        """Each arm's state."""
        return self._states[:, step + _WARM_UP_STEPS]


def _vehicle_sizes(rng: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
    truck = rng.random(count) < 0.08
    return rng.uniform(4.1, 5.2, count) + 3.5 * truck, rng.uniform(1.8, 2.1, count) + 0.4 * truck


def drivers(junction: Junction, signals: Signals, rng: np.random.Generator) -> Agents:
    """Vehicles and cyclists, driven by the intelligent driver model (Treiber, Hennecke and Helbing, 2000)."""
    offsets = np.append(junction.offsets, junction.bike_offset)
    arm, lane, slot = np.indices((len(ARMS), len(offsets), 9)).reshape(3, -1)
    taken = rng.random(len(arm)) < np.where(lane == junction.lanes, 0.08, rng.uniform(0.3, 0.6))
    taken[2] = True  # There is always a vehicle to be the ego.
    arm, lane, slot = arm[taken], lane[taken], slot[taken]
    count, offset, cyclist = len(arm), offsets[lane], lane == junction.lanes
    wish = rng.random(count)
    may_turn_left = (lane == 0) & (signals.phases == 4 if junction.signals else arm % 2 == 1)
    turn = np.select(
        [may_turn_left & (wish < 0.35), (lane == junction.lanes - 1) & (wish > 0.65)], [LEFT, RIGHT], STRAIGHT
    )
    length, width = np.where(cyclist, [[1.8], [0.7]], _vehicle_sizes(rng, count))
    cruise = np.where(cyclist, rng.uniform(3.5, 6, count), rng.uniform(8, 12) + rng.uniform(-1.5, 1.5, count))

    # Two places in each lane are past the junction, and the rest lead up to it.
    turn_end = junction.turn_length(offset, turn)
    along = np.where(slot < 2, 2 * junction.half_size + 15 - 18 * slot, 22 - 18 * slot) + rng.uniform(-3, 3, count)
    speed = np.minimum(cruise, np.sqrt(2 * _BRAKING * abs(along - STOP_LINE + length)))
    queued = (arm[:, None] == arm) & (lane[:, None] == lane) & (slot[:, None] > slot)
    same_turn, bumpers = turn[:, None] == turn, (length[:, None] + length) / 2
    must_give_way = (arm % 2 == 1) & (not junction.signals)
    priority = (arm % 2 == 0) & ~cyclist

    path = []
    for step in range(-_WARM_UP_STEPS, STEPS):
        path.append(along)
        to_line = STOP_LINE - along - length / 2
        if junction.signals:
            halts = (signals.at(step)[arm] != GO) & (speed**2 < 4 * _BRAKING * to_line)
        else:
            if not (priority & (along > -20) & (along < turn_end)).any():
                must_give_way &= (speed > 0.5) | (to_line > 3)
            halts = must_give_way & (to_line > 0)
        gaps = np.where(queued & (same_turn | (along < 8)), along - along[:, None] - bumpers, np.inf)
        gap, ahead = gaps.min(axis=1), speed[gaps.argmin(axis=1)]
        halts &= to_line + 1 < gap
        gap, ahead = np.where(halts, to_line + 1, gap), np.where(halts, 0, ahead)

        bend = np.sqrt(_TURN_SPEED**2 + _BRAKING * np.maximum(-along, 0))
        limit = np.where((turn != STRAIGHT) & (along < turn_end), np.minimum(cruise, bend), cruise)
        wanted_gap = 2 + np.maximum(speed + speed * (speed - ahead) / (2 * (_ACCELERATION * _BRAKING) ** 0.5), 0)
        acceleration = _ACCELERATION * (1 - (speed / limit) ** 4 - (wanted_gap / np.maximum(gap, 0.1)) ** 2)
        speed = np.maximum(speed + np.maximum(acceleration, -8) * STEP_SECONDS, 0)
        along = along + speed * STEP_SECONDS

    position, heading = junction.route(offset[:, None], turn[:, None], np.transpose(path[_WARM_UP_STEPS:]))
    kind = np.where(cyclist, AGENT_TYPES["cyclists"], AGENT_TYPES["vehicles"])
    return Agents(position * ARMS[arm, None], heading * ARMS[arm, None], length, width, kind)


def parked_cars(junction: Junction, rng: np.random.Generator) -> Agents:
    count = int(rng.integers(2, 10))
    arm, side, slot = np.unravel_index(rng.choice(len(ARMS) * 2 * 5, count, replace=False), (len(ARMS), 2, 5))
    side = 2 * side - 1
    position = (-junction.half_size - 12 - 9.5 * slot - 1j * side * (junction.kerb - 1.3)) * ARMS[arm]
    still = np.ones(STEPS)
    kind = np.full(count, AGENT_TYPES["vehicles"])
    return Agents(np.outer(position, still), np.outer(side * ARMS[arm], still), *_vehicle_sizes(rng, count), kind)


def pedestrians(junction: Junction, rng: np.random.Generator) -> Agents:
    """They walk along the pavements, and some of them over a crosswalk."""
    count = rng.integers(2, 9)
    arm, side, direction = ARMS[rng.integers(len(ARMS), size=count)], *rng.choice([-1, 1], (2, count))
    crossing = rng.random(count) < 0.3
    on_pavement = -junction.half_size - rng.uniform(12, 40, count) + 1j * side * (junction.kerb + 1.5)
    start = np.where(crossing, -junction.half_size + STOP_LINE / 2 + 1j * side * junction.kerb, on_pavement)
    heading = np.where(crossing, -1j * side, direction) * arm
    walked = np.outer(rng.uniform(0.9, 1.6, count) * heading, np.arange(STEPS) * STEP_SECONDS)
    size, kind = np.full(count, 0.8), np.full(count, AGENT_TYPES["pedestrians"])
    return Agents((start * arm)[:, None] + walked, np.outer(heading, np.ones(STEPS)), size, size, kind)
