"""Our messages against Waymo's generated modules, both in this process. `run.py` puts those on the path."""

import tarfile
import zlib
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
from waymo_open_dataset.protos import occupancy_flow_metrics_pb2, occupancy_flow_submission_pb2, scenario_pb2

from jobs.occupancy_flow import Waypoints, ground_truth, read_scenes, task_config
from jobs.occupancy_flow.challenge.submission import Method, encode_prediction, pack, write_shard
from jobs.occupancy_flow.raster.sample import INPUTS, make_sample
from jobs.occupancy_flow.task import TaskConfig
from jobs.occupancy_flow.womd import protos
from jobs.occupancy_flow.womd.records import write_record
from jobs.occupancy_flow.womd.scene import Road, Scene


def check_schema() -> None:
    """Each of our fields, at any depth, has Waymo's number, type and repetition."""

    def check(ours: object, theirs: object) -> None:
        for field in ours.fields:
            other = theirs.fields_by_name[field.name]
            kind = other.TYPE_INT32 if other.enum_type else other.type
            assert (field.number, field.type, field.is_repeated) == (other.number, kind, other.is_repeated), field.name
            if field.message_type:
                check(field.message_type, other.message_type)

    for module, name in (
        (scenario_pb2, "Scenario"),
        (occupancy_flow_metrics_pb2, "OccupancyFlowTaskConfig"),
        (occupancy_flow_submission_pb2, "ChallengeSubmission"),
    ):
        check(getattr(protos, name).DESCRIPTOR, getattr(module, name).DESCRIPTOR)


def check_task_config() -> None:
    theirs = occupancy_flow_metrics_pb2.OccupancyFlowTaskConfig
    assert task_config(theirs()) == TaskConfig()
    assert theirs(**asdict(TaskConfig())) == theirs(**{name: getattr(theirs(), name) for name in asdict(TaskConfig())})
    changed = replace(TaskConfig(), num_waypoints=10, pixels_per_meter=1.7, normalize_sdc_yaw=False)
    assert task_config(theirs(**asdict(changed))) == changed


def check_submission(scene: Scene, folder: Path) -> None:
    truth = ground_truth(scene)
    prediction = encode_prediction(scene.scenario_id, Waypoints(truth.observed * 0.6, truth.occluded, truth.flow))
    write_shard(folder / "shard", [prediction], Method("someone@example.org"), parameters=13_277_788)
    pack(folder / "submission.tar.gz", [folder / "shard"])
    with tarfile.open(folder / "submission.tar.gz") as archive:
        data = archive.extractfile("occupancy_flow_submission.binproto-00000-of-00001").read()
    submission = occupancy_flow_submission_pb2.ChallengeSubmission.FromString(data)
    for name in ("uses_lidar_data", "uses_camera_data", "uses_public_model_pretraining"):
        assert submission.HasField(name) and not getattr(submission, name)
    assert (submission.account_name, submission.num_model_parameters) == ("someone@example.org", "13M")
    (parsed,) = submission.scenario_predictions
    assert parsed.scenario_id == scene.scenario_id
    for waypoint, observed, occluded, flow in zip(parsed.waypoints, *truth[:3], strict=True):
        assert zlib.decompress(waypoint.observed_vehicles_occupancy) == (observed * 153).astype(np.uint8).tobytes()
        assert zlib.decompress(waypoint.occluded_vehicles_occupancy) == (occluded * 255).astype(np.uint8).tobytes()
        assert zlib.decompress(waypoint.all_vehicles_flow) == flow.round().astype(np.int8).tobytes()


def write_scenario(scene: Scene, path: Path) -> None:
    """The scene as a record of Waymo's own Scenario class."""
    scenario = scenario_pb2.Scenario(
        scenario_id=scene.scenario_id, sdc_track_index=scene.ego, current_time_index=scene.current
    )
    names = ("center_x", "center_y", "heading", "length", "width", "velocity_x", "velocity_y", "valid")
    for kind, *fields in zip(scene.agent_types, *(field.tolist() for field in scene.tracks), strict=True):
        states = [dict(zip(names, state, strict=True)) for state in zip(*fields, strict=True)]
        scenario.tracks.add(object_type=int(kind), states=states)
    for number in np.unique(scene.road.id):
        kind = Road(scene.road.type[scene.road.id == number][0])
        points = [{"x": x, "y": y} for x, y in scene.road.xy[scene.road.id == number].tolist()]
        if kind > Road.STOP_SIGN:
            scenario.map_features.add(**{kind.name.lower(): {"polygon": points}})
        elif kind == Road.STOP_SIGN:
            scenario.map_features.add(stop_sign={"position": points[0]})
        else:
            first, name = max(group for group in ((0, "lane"), (5, "road_line"), (14, "road_edge")) if group[0] <= kind)
            scenario.map_features.add(**{name: {"type": kind - first, "polyline": points}})
    moments = [scenario.dynamic_map_states.add() for _ in range(scene.tracks.valid.shape[1])]
    for (x, y), state, step in zip(*(field.tolist() for field in scene.light_log), strict=True):
        moments[step].lane_states.add(state=state, stop_point={"x": x, "y": y})
    with path.open("wb") as file:
        write_record(file, scenario.SerializeToString())


def check_scenario(scene: Scene, folder: Path) -> None:
    write_scenario(scene, folder / "scenario")
    found = next(read_scenes(folder / "scenario"))
    np.testing.assert_equal(make_sample(found, TaskConfig(), INPUTS), make_sample(scene, TaskConfig(), INPUTS))
