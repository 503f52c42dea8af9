"""Small scenes, files and damage that the occupancy-flow tests share."""

import subprocess
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st

from jobs.occupancy_flow import task_config
from jobs.occupancy_flow.simulate import simulate_scene, write_scenes
from jobs.occupancy_flow.womd.records import record_places, write_record
from jobs.occupancy_flow.womd.scene import LightLog, RoadGraph, Scene, Tracks

FIXTURES = Path(__file__).parent / "fixtures"
SMALL = task_config(
    "grid_height_cells: 36 grid_width_cells: 27 sdc_y_in_grid: 26 sdc_x_in_grid: 13 pixels_per_meter: 0.45 "
    "num_future_steps: 30 num_waypoints: 3 agent_points_per_side_length: 6 agent_points_per_side_width: 3"
)
seeded = settings(max_examples=150, derandomize=True, deadline=None, database=None)


@cache
def scene(number=0):
    return simulate_scene(0, number)


def ids_of(numbers):
    return [scene(number).scenario_id for number in numbers]


def write_numbered(path, numbers):
    return write_scenes(path, map(scene, numbers))


def write_records(path, records):
    with path.open("wb") as file:
        for data in records:
            write_record(file, data)
    return path


def corrupt(path, record, byte=100):
    """Flips a bit `byte` bytes into a record, whose header is 12 bytes long."""
    data = bytearray(path.read_bytes())
    data[list(record_places(path))[record].offset + byte] ^= 1
    path.write_bytes(data)
    return path


def without_future(original):
    """As in the test split."""
    valid = original.tracks.valid.copy()
    valid[:, original.current + 1 :] = False
    return replace(original, tracks=original.tracks._replace(valid=valid))


def straight_scene(*agents, road=(), lights=()):
    """The ego stands at (100, 200) and faces +x. Each other agent is (type, x, y, vx, vy, valid steps), relative to it.

    `road` holds (type, points) and `lights` holds (state, x, y), also relative to the ego.
    """
    kind, x, y, vx, vy, steps = zip((1, 0, 0, 0, 0, range(91)), *agents, strict=True)
    x, y, vx, vy = (np.array(values)[:, None] + np.zeros(91) for values in (x, y, vx, vy))
    seconds = (np.arange(91) - 10) / 10
    states = [100 + x + vx * seconds, 200 + y + vy * seconds, np.arctan2(vy, vx), 0 * x + 4, 0 * x + 2, vx, vy]
    valid = np.array([np.isin(np.arange(91), list(seen)) for seen in steps])
    points = np.array([(number, kind, *xy) for number, (kind, line) in enumerate(road) for xy in line]).reshape(-1, 4)
    signals, origin = np.array(lights).reshape(-1, 3), np.array([100, 200])
    light_log = LightLog(
        np.tile(np.float32(signals[:, 1:] + origin), (91, 1)),
        np.tile(signals[:, 0].astype(int), 91),
        np.arange(91).repeat(len(signals)),
    )
    return Scene(
        "straight",
        Tracks(*np.array(states, np.float32), valid),
        np.array(kind),
        ego=0,
        current=10,
        road=RoadGraph(np.float32(points[:, 2:] + origin), points[:, 1].astype(int), points[:, 0].astype(int)),
        lights=light_log.at(10),
        light_log=light_log,
    )


@st.composite
def damaged(draw, data):
    """A copy that is cut short, or has a bit flipped, or has bytes taken out or put in."""
    at = draw(st.integers(0, len(data) - 1))
    return draw(
        st.one_of(
            st.just(data[:at]),
            st.integers(0, 7).map(lambda bit: data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :]),
            st.integers(1, 40).map(lambda count: data[:at] + data[at + count :]),
            st.binary(min_size=1, max_size=12).map(lambda extra: data[:at] + extra + data[at:]),
        )
    )


def command(*arguments):
    return [sys.executable, "-m", "jobs.occupancy_flow", *map(str, arguments)]


def occupancy_flow(*arguments, cwd, code=0):
    """Runs the real command, and checks its exit code."""
    result = subprocess.run(command(*arguments), cwd=cwd, capture_output=True, text=True, check=False)
    assert result.returncode == code, result.stdout + result.stderr
    assert "Traceback" not in result.stderr
    return result
