"""Simulated scenes, and record files of them."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from jobs.occupancy_flow.progress import reported
from jobs.occupancy_flow.simulate.junction import ARMS, STOP_LINE, STRAIGHT, Junction
from jobs.occupancy_flow.simulate.traffic import (
    CURRENT,
    STEP_SECONDS,
    STEPS,
    Agents,
    Signals,
    drivers,
    parked_cars,
    pedestrians,
)
from jobs.occupancy_flow.storage import cache_folder, digest, published
from jobs.occupancy_flow.womd.example import encode_example
from jobs.occupancy_flow.womd.records import write_record
from jobs.occupancy_flow.womd.scene import AGENT_TYPES, LightLog, RoadGraph, Scene, Tracks

_SENSOR_METERS = 70


class _World:
    """Bends the junction's straight roads a little, and sets it down somewhere, as WOMD's coordinates do."""

    def __init__(self, rng: np.random.Generator) -> None:
        self._bend = np.exp(2j * np.pi * rng.random()) / rng.uniform(500, 1500)
        self._turn = np.exp(2j * np.pi * rng.random())
        self._shift = complex(*rng.uniform(-3000, 3000, 2))

    def place(self, points: np.ndarray) -> np.ndarray:
        return (points + self._bend * points**2 / 2) * self._turn + self._shift

    def xy(self, points: np.ndarray) -> np.ndarray:
        return self.place(points).view(np.float64).reshape(-1, 2).astype(np.float32)

    def yaw(self, points: np.ndarray, headings: np.ndarray) -> np.ndarray:
        return np.angle(headings * (1 + self._bend * points) * self._turn)


def _visibility(agents: Agents, ego: int, rng: np.random.Generator) -> np.ndarray:
    """Agents are seen within the sensors' range. Some are hidden at first, and some are lost for a moment."""
    count, steps = len(agents.type), np.arange(STEPS)
    appears = np.where(rng.random(count) < 0.12, rng.integers(1, STEPS - 20, count), 0)
    lost = np.where(rng.random(count) < 0.1, rng.integers(STEPS, size=count), -STEPS)
    in_range = abs(agents.position - agents.position[ego]) < _SENSOR_METERS
    valid = in_range & (steps >= appears[:, None]) & (abs(steps - lost[:, None]) > 2)
    valid[ego] = True
    return valid


def simulate_scene(seed: int, number: int = 0) -> Scene:
    """Scene `number` of the series `seed`."""
    rng = np.random.default_rng([seed, number])
    junction = Junction(lanes=int(rng.integers(1, 3)), signals=rng.random() < 0.75)
    signals, world = Signals(junction, rng), _World(rng)
    moving = drivers(junction, signals, rng)
    agents = Agents(
        *map(np.concatenate, zip(moving, parked_cars(junction, rng), pedestrians(junction, rng), strict=True))
    )

    # The ego is the vehicle that is nearest to a place on the approach to the junction.
    ahead = -moving.position[:, CURRENT] / moving.heading[:, CURRENT]
    fit = abs(ahead - junction.half_size - rng.uniform(0, 25))
    ego = int(np.where(moving.type == AGENT_TYPES["vehicles"], fit, np.inf).argmin())

    position = world.place(agents.position)
    velocity = np.gradient(position, STEP_SECONDS, axis=1)
    length, width = (np.outer(size, np.ones(STEPS)) for size in (agents.length, agents.width))
    yaw = world.yaw(agents.position, agents.heading)
    states = np.array([position.real, position.imag, yaw, length, width, velocity.real, velocity.imag], np.float32)

    kinds, outlines = zip(*junction.features(), strict=True)
    ids = np.repeat(np.arange(len(kinds)), [len(outline) for outline in outlines])
    stop_points = junction.route(junction.offsets, STRAIGHT, np.array(STOP_LINE))[0][
        : junction.lanes * junction.signals
    ]
    light_log = LightLog(
        xy=np.tile(world.xy(np.outer(ARMS, stop_points).ravel()), (STEPS, 1)),
        state=np.concatenate([signals.at(step) for step in range(STEPS)]).repeat(len(stop_points)),
        step=np.arange(STEPS).repeat(len(ARMS) * len(stop_points)),
    )
    return Scene(
        scenario_id=digest(seed, number)[:16],
        tracks=Tracks._make([*states, _visibility(agents, ego, rng)]),
        agent_types=agents.type,
        ego=ego,
        current=CURRENT,
        road=RoadGraph(world.xy(np.concatenate(outlines)), np.array(kinds)[ids], ids),
        lights=light_log.at(CURRENT),
        light_log=light_log,
    )


def write_scenes(path: Path, scenes: Iterable[Scene], road_points: int | None = None) -> Path:
    """Writes tf.Example records, padded to WOMD's sizes if `road_points` is given."""
    with published(path) as file:
        for scene in scenes:
            write_record(file, encode_example(scene, road_points))
    return path


def simulated_records(count: int, seed: int) -> Path:
    """A record file of `count` scenes in the user's cache folder, written on first use. Seeds share no scene."""
    # Named after the simulator's code, so that a change to it never meets stale scenes.
    code = digest([source.read_bytes() for source in sorted(Path(__file__).parent.glob("*.py"))])
    path = cache_folder() / "simulated" / f"{code[:8]}-seed-{seed}-scenes-{count}.tfrecord"
    if not path.exists():
        write_scenes(
            path, (simulate_scene(seed, number) for number in reported(range(count), count, "Simulating scenes"))
        )
    return path
