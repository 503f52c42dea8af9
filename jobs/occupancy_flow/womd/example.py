"""Scenes to and from tf.Example records."""

from typing import Any

import numpy as np

from jobs.occupancy_flow.womd.protos import Example
from jobs.occupancy_flow.womd.scene import MAX_AGENTS, LightLog, RoadGraph, Scene, Tracks

_UNREAD = ("/z", "/height", "/vel_yaw", "/timestamp_micros", "/dir")
_PERIODS = ("past", "current", "future")
_LIGHT_SLOTS = 16
_STEP_MICROSECONDS = 100_000


def _values(features: dict[str, Any], key: str, *shape: int) -> np.ndarray:
    if key not in features:
        raise ValueError(f"this tf.Example has no {key!r}, so it is not a motion scene")
    feature = features[key]
    if feature.HasField("float_list"):
        # Packed floats end the message as they lie in memory. This is far quicker than iterating over them.
        packed, count = feature.float_list.SerializeToString(), len(feature.float_list.value)
        values = np.frombuffer(packed, "<f4", count, len(packed) - 4 * count)
    else:
        values = np.array(feature.int64_list.value, np.int64)
    try:
        return values.reshape(shape)
    except ValueError:
        raise ValueError(f"{key!r} has {values.size} values, which do not fit the shape {shape}") from None


def _light_log(features: dict[str, Any], steps: dict[str, int]) -> LightLog:
    """The current lights are required. The official grids use no others, so a record may lack them."""
    logs, first = [], 0
    for period, count in steps.items():
        keys = [f"traffic_light_state/{period}/{name}" for name in ("valid", "x", "y", "state")]
        if period == "current" or (count and all(key in features for key in keys)):
            lit = _values(features, keys[0], count, -1) > 0
            x, y, state = (_values(features, key, *lit.shape)[lit] for key in keys[1:])
            logs.append((np.column_stack([x, y]), state, first + np.nonzero(lit)[0]))
        first += count
    return LightLog(*map(np.concatenate, zip(*logs, strict=True)))


def parse_example(features: dict[str, Any]) -> Scene:
    """The scene in an Example's features. The numbers of agents, steps and map points are taken from the data."""
    agent_types = _values(features, "state/type", -1)
    agents = len(agent_types)
    egos = np.flatnonzero(_values(features, "state/is_sdc", agents) == 1)
    if len(egos) != 1:
        raise ValueError(f"it has {len(egos)} ego vehicles instead of one")

    periods = _PERIODS if "state/future/valid" in features else _PERIODS[:2]
    steps = {period: _values(features, f"state/{period}/valid", agents, -1).shape[1] for period in periods}

    def track(name: str) -> np.ndarray:
        values = np.hstack([_values(features, f"state/{period}/{name}", agents, n) for period, n in steps.items()])
        return values > 0 if name == "valid" else values.astype(np.float32, copy=False)

    on_map = _values(features, "roadgraph_samples/valid", -1) > 0
    light_log = _light_log(features, steps)

    def road(name: str, *shape: int) -> np.ndarray:
        return _values(features, f"roadgraph_samples/{name}", len(on_map), *shape)[on_map]

    return Scene(
        scenario_id=b"".join(features["scenario/id"].bytes_list.value).decode() if "scenario/id" in features else "",
        tracks=Tracks(*map(track, Tracks._fields)),
        agent_types=agent_types,
        ego=int(egos[0]),
        current=steps["past"],
        road=RoadGraph(road("xyz", 3)[:, :2], road("type"), road("id")),
        lights=light_log.at(steps["past"]),
        light_log=light_log,
    )


def encode_example(scene: Scene, road_points: int | None = None) -> bytes:
    """A record of what `parse_example` reads.

    With `road_points` (20,000 or 30,000), it is as large as WOMD's own: padded to the fixed sizes, and with every key
    that Waymo's parser requires.
    """
    example = Example()
    example.features.feature.add(key="scenario/id").value.bytes_list.value.append(scene.scenario_id.encode())

    def add(key: str, values: np.ndarray, rows: int | None = None) -> None:
        if road_points is None and key.endswith(_UNREAD):
            return
        feature = example.features.feature.add(key=key).value
        numbers = feature.float_list if values.dtype.kind == "f" else feature.int64_list
        numbers.value.extend((values if values.dtype != bool else values.astype(int)).ravel().tolist())
        if rows is not None:
            padding = 0 if values.dtype == bool else -1
            numbers.value.extend([padding] * ((rows - len(values)) * int(np.prod(values.shape[1:]))))

    tracks, agents = scene.tracks, MAX_AGENTS if road_points else None
    numbers = np.arange(len(scene.agent_types))
    add("state/id", numbers.astype(np.float32), agents)
    add("state/type", scene.agent_types.astype(np.float32), agents)
    add("state/is_sdc", numbers == scene.ego, agents)
    add("state/tracks_to_predict", numbers == scene.ego, agents)
    fields = tracks._asdict() | {
        "z": np.zeros_like(tracks.x),
        "height": np.full_like(tracks.x, 1.7),
        "vel_yaw": np.arctan2(tracks.velocity_y, tracks.velocity_x),
        "timestamp_micros": np.indices(tracks.x.shape)[1] * _STEP_MICROSECONDS,
    }
    for name, field in fields.items():
        masked = field if name == "valid" else np.where(tracks.valid, field, -1)
        periods = np.split(masked, [scene.current, scene.current + 1], axis=1)
        for period, values in zip(_PERIODS, periods, strict=True):
            add(f"state/{period}/{name}", values, agents)

    xyz = np.pad(scene.road.xy, [(0, 0), (0, 1)])
    ahead = np.diff(xyz, axis=0, append=xyz[-1:]) * (np.diff(scene.road.id, append=-1) == 0)[:, None]
    add("roadgraph_samples/xyz", xyz, road_points)
    add("roadgraph_samples/dir", ahead / np.linalg.norm(ahead, axis=1, keepdims=True).clip(1e-9), road_points)
    add("roadgraph_samples/id", scene.road.id, road_points)
    add("roadgraph_samples/type", scene.road.type, road_points)
    add("roadgraph_samples/valid", np.ones(len(xyz), bool), road_points)

    for name, table in _light_tables(scene).items():
        for period, values in zip(_PERIODS, np.split(table, [scene.current, scene.current + 1]), strict=True):
            add(f"traffic_light_state/{period}/{name}", values)
    return example.SerializeToString()


def _light_tables(scene: Scene) -> dict[str, np.ndarray]:
    """Each of the lights' fields as [steps, slots]."""
    moments = [scene.light_log.at(step) for step in range(scene.tracks.valid.shape[1])]
    moments[scene.current] = scene.lights
    shape = len(moments), max(_LIGHT_SLOTS, *(len(lights.state) for lights in moments))
    xyz, state = np.full((*shape, 3), -1, np.float32), np.full(shape, -1)
    for step, lights in enumerate(moments):
        xyz[step, : len(lights.state), :2], state[step, : len(lights.state)] = lights
    return {"x": xyz[..., 0], "y": xyz[..., 1], "z": xyz[..., 2], "state": state, "valid": state >= 0}
