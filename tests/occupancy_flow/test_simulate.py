import numpy as np

from jobs.occupancy_flow import ground_truth, read_scenes
from jobs.occupancy_flow.simulate import simulate_scene, simulated_records
from jobs.occupancy_flow.simulate.junction import STOP_LINE, Junction
from jobs.occupancy_flow.simulate.traffic import GO, STOP, Signals, drivers
from jobs.occupancy_flow.womd.example import encode_example
from jobs.occupancy_flow.womd.scene import Road
from tests.occupancy_flow.helpers import SMALL, scene


def test_a_seed_fixes_the_scene():
    assert encode_example(simulate_scene(3, 1)) == encode_example(simulate_scene(3, 1))
    assert len({simulate_scene(seed, number).scenario_id for seed in range(2) for number in range(2)}) == 4


def test_records_are_written_once():
    path = simulated_records(2, seed=0)
    written = path.stat().st_mtime_ns
    assert [found.scenario_id for found in read_scenes(path)] == [scene(0).scenario_id, scene(1).scenario_id]
    assert simulated_records(2, seed=0).stat().st_mtime_ns == written


def test_the_traffic_has_all_that_a_model_should_learn():
    scenes = [scene(number) for number in range(8)]
    assert {1, 2, 3} == set(np.concatenate([each.agent_types for each in scenes]))
    assert {STOP, GO} <= set(np.concatenate([each.lights.state for each in scenes]))
    assert {Road.STOP_SIGN, Road.CROSSWALK, Road.BIKE_LANE} <= set(np.concatenate([each.road.type for each in scenes]))
    yaw = np.concatenate([each.tracks.bbox_yaw for each in scenes])
    speed = np.concatenate([np.hypot(each.tracks.velocity_x, each.tracks.velocity_y) for each in scenes])
    turned = np.sin(yaw[:, -1] - yaw[:, 0])
    assert (turned > 0.9).any() and (turned < -0.9).any()
    assert ((speed[:, 0] > 4) & (speed[:, -1] < 0.1)).any()
    assert ((speed[:, 0] < 0.5) & (speed[:, -1] > 4)).any()
    assert speed.max() < 20
    assert any(ground_truth(each, SMALL).occluded.any() for each in scenes)


def test_drivers_stop_at_a_red_light():
    junction, waiting = Junction(lanes=2, signals=True), 0
    for seed in range(12):
        rng = np.random.default_rng(seed)
        signals = Signals(junction, rng)
        if all(signals.at(step)[0] == STOP for step in range(-30, 91)):
            agents = drivers(junction, signals, rng)
            past_line = agents.position.real + junction.half_size - STOP_LINE
            arriving = (agents.heading[:, 0] == 1) & (past_line[:, 0] < -5)
            assert (past_line[arriving] < 0).all()
            waiting += arriving.sum()
    assert waiting > 5
