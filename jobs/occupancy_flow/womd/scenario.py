"""Scenes from Scenario protos."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from jobs.occupancy_flow.womd.scene import MAX_AGENTS, Lights, Road, RoadGraph, Scene, Tracks

_STATE = attrgetter("center_x", "center_y", "heading", "length", "width", "velocity_x", "velocity_y", "valid")
_FIRST_TYPE = {"lane": Road.UNDEFINED_LANE, "road_line": Road.UNKNOWN_LINE, "road_edge": Road.UNKNOWN_EDGE}


def parse_scenario(scenario: Any) -> Scene:
    if not 0 <= scenario.sdc_track_index < len(scenario.tracks):
        raise ValueError("the Scenario has no ego vehicle")
    steps, current = len(scenario.tracks[0].states), scenario.current_time_index
    if not 0 <= current < steps or any(len(track.states) != steps for track in scenario.tracks):
        raise ValueError("the Scenario's tracks differ in length or end before the current step")
    states = np.array([list(map(_STATE, track.states)) for track in scenario.tracks], np.float32)
    kept = _kept_agents(scenario, states)
    x, y, yaw, length, width, velocity_x, velocity_y, valid = states[kept].transpose(2, 0, 1)
    moments = scenario.dynamic_map_states
    signals = moments[current].lane_states if current < len(moments) else []
    return Scene(
        scenario_id=scenario.scenario_id,
        tracks=Tracks(x, y, yaw, length, width, velocity_x, velocity_y, valid > 0),
        agent_types=np.array([track.object_type for track in scenario.tracks])[kept],
        ego=0,
        current=current,
        road=_road_graph(scenario.map_features),
        lights=Lights(_xy([signal.stop_point for signal in signals]), np.array([s.state for s in signals], np.int64)),
    )


def _kept_agents(scenario: Any, states: np.ndarray) -> np.ndarray:
    """The 128 agents that Waymo's converter keeps, since the official truth is drawn from its tf.Examples.

    They are the ego, the agents to predict, those present now (nearest first), and then the longest tracks.
    """
    ego, now, valid = scenario.sdc_track_index, states[:, scenario.current_time_index], states[..., -1]
    distance = np.where(now[:, -1] > 0, np.linalg.norm(now[:, :2] - now[ego, :2], axis=1), np.inf)
    numbers = np.arange(len(states))
    required = np.isin(numbers, [track.track_index for track in scenario.tracks_to_predict])
    return np.lexsort((-valid.sum(axis=1), distance, ~required, numbers != ego))[:MAX_AGENTS]


def _xy(points: Sequence[Any]) -> np.ndarray:
    return np.array([(point.x, point.y) for point in points], np.float32).reshape(-1, 2)


def _road_graph(map_features: Sequence[Any]) -> RoadGraph:
    points: list[Any] = []
    types, sizes = [], []
    for feature in map_features:
        for field, shape in feature.ListFields():
            if field.name in _FIRST_TYPE:
                kind, outline = _FIRST_TYPE[field.name] + shape.type, shape.polyline
            else:
                kind, outline = (
                    Road[field.name.upper()],
                    [shape.position] if field.name == "stop_sign" else shape.polygon,
                )
            points.extend(outline)
            types.append(kind)
            sizes.append(len(outline))
    ids = np.repeat(np.arange(len(sizes)), np.array(sizes, np.int64))
    return RoadGraph(_xy(points), np.array(types, np.int64)[ids], ids)
