"""Scenes from Scenario protos."""

from collections.abc import Iterable, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any

import numpy as np

from jobs.occupancy_flow.womd.scene import MAX_AGENTS, LightLog, Road, RoadGraph, Scene, Tracks

_STATE = attrgetter("center_x", "center_y", "heading", "length", "width", "velocity_x", "velocity_y", "valid")
_FIRST_TYPE = {"lane": Road.UNDEFINED_LANE, "road_line": Road.UNKNOWN_LINE, "road_edge": Road.UNKNOWN_EDGE}
_POINT = attrgetter("x", "y")
# A window is as long as an ordinary scene.
_PAST_STEPS, _FUTURE_STEPS, _WINDOW_STRIDE = 10, 80, 50


def window_steps(scenario: Any) -> range:
    """The current steps of the windows of a 20-second scene, which marks none. Empty for any other scene."""
    steps = len(scenario.tracks[0].states) if scenario.tracks else 0
    windows = range(_PAST_STEPS, steps - _FUTURE_STEPS, _WINDOW_STRIDE)
    return windows if scenario.current_time_index == 0 and len(windows) > 1 else range(0)


def parse_scenario(scenario: Any, window: int = 0) -> Scene:
    """A window keeps all the scene's steps. Its id ends in its current step."""
    if not 0 <= scenario.sdc_track_index < len(scenario.tracks):
        raise ValueError("the Scenario has no ego vehicle")
    steps, current = len(scenario.tracks[0].states), scenario.current_time_index
    scenario_id, span = scenario.scenario_id, slice(None)
    if windows := window_steps(scenario):
        current = windows[window]
        scenario_id, span = f"{scenario_id}-{current:03d}", slice(current - _PAST_STEPS, current + _FUTURE_STEPS + 1)
    if not 0 <= current < steps or any(len(track.states) != steps for track in scenario.tracks):
        raise ValueError("the Scenario's tracks differ in length or end before the current step")
    states = _table(_STATE, (state for track in scenario.tracks for state in track.states)).reshape(-1, steps, 8)
    kept = _kept_agents(scenario, states[:, current], states[:, span, -1])
    x, y, yaw, length, width, velocity_x, velocity_y, valid = states[kept].transpose(2, 0, 1)
    light_log = _light_log(scenario.dynamic_map_states)
    return Scene(
        scenario_id=scenario_id,
        tracks=Tracks(x, y, yaw, length, width, velocity_x, velocity_y, valid > 0),
        agent_types=np.array([track.object_type for track in scenario.tracks])[kept],
        ego=0,
        current=current,
        road=_road_graph(scenario.map_features),
        lights=light_log.at(current),
        light_log=light_log,
    )


def _kept_agents(scenario: Any, now: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """The 128 agents that Waymo's converter keeps, since the official truth is drawn from its tf.Examples.

    They are the ego, the agents to predict, those present now (nearest first), and then the longest tracks.
    """
    ego = scenario.sdc_track_index
    distance = np.where(now[:, -1] > 0, np.linalg.norm(now[:, :2] - now[ego, :2], axis=1), np.inf)
    numbers = np.arange(len(now))
    required = np.isin(numbers, [track.track_index for track in scenario.tracks_to_predict])
    return np.lexsort((-valid.sum(axis=1), distance, ~required, numbers != ego))[:MAX_AGENTS]


def _table(fields: attrgetter, messages: Iterable[Any]) -> np.ndarray:
    """The messages' fields in one flat array."""
    return np.fromiter(chain.from_iterable(map(fields, messages)), np.float64).astype(np.float32)


def _xy(points: Iterable[Any]) -> np.ndarray:
    return _table(_POINT, points).reshape(-1, 2)


def _light_log(moments: Sequence[Any]) -> LightLog:
    signals = [signal for moment in moments for signal in moment.lane_states]
    return LightLog(
        xy=_xy(signal.stop_point for signal in signals),
        state=np.array([signal.state for signal in signals], np.int64),
        step=np.repeat(np.arange(len(moments)), np.array([len(moment.lane_states) for moment in moments], np.int64)),
    )


def _road_graph(map_features: Sequence[Any]) -> RoadGraph:
    outlines, types = [], []
    for feature in map_features:
        for field, shape in feature.ListFields():
            if field.name in _FIRST_TYPE:
                kind, outline = _FIRST_TYPE[field.name] + shape.type, shape.polyline
            else:
                kind, outline = (
                    Road[field.name.upper()],
                    [shape.position] if field.name == "stop_sign" else shape.polygon,
                )
            outlines.append(outline)
            types.append(kind)
    ids = np.repeat(np.arange(len(outlines)), np.array([len(outline) for outline in outlines], np.int64))
    return RoadGraph(_xy(chain.from_iterable(outlines)), np.array(types, np.int64)[ids], ids)
