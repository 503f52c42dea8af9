import gzip
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jobs.occupancy_flow import ground_truth, read_scenes
from jobs.occupancy_flow.data.dataset import SceneDataset
from jobs.occupancy_flow.data.detect import open_source
from jobs.occupancy_flow.data.prepare import prepare
from jobs.occupancy_flow.raster.sample import make_sample
from jobs.occupancy_flow.simulate import write_scenes
from jobs.occupancy_flow.womd.example import encode_example
from jobs.occupancy_flow.womd.protos import Example, Scenario
from jobs.occupancy_flow.womd.reader import parse_scene
from jobs.occupancy_flow.womd.records import BadRecord, Place
from jobs.occupancy_flow.womd.scene import Road
from launcher import UserError
from tests.occupancy_flow.helpers import (
    FIXTURES,
    SMALL,
    corrupt,
    damaged,
    ids_of,
    scene,
    seeded,
    straight_scene,
    without_future,
    write_numbered,
    write_records,
)

PLACE = Place(FIXTURES, 7, 0)


def example_without(prefix):
    example = Example.FromString(encode_example(scene()))
    kept = [entry for entry in example.features.feature if not entry.key.startswith(prefix)]
    return Example(features={"feature": kept}).SerializeToString()


def scenario(tracks, steps=11, **fields):
    """Track n stands n metres from the origin."""
    tracks = [{"object_type": 1, "states": [{"center_x": x, "valid": True}] * steps} for x in range(tracks)]
    return Scenario(scenario_id="abc", tracks=tracks, current_time_index=10, **fields)


@pytest.mark.parametrize("road_points", [None, 20_000, 30_000])
def test_every_version_of_tf_example_gives_the_same_sample(tmp_path, road_points):
    (found,) = read_scenes(write_scenes(tmp_path / "scene", [scene()], road_points))
    assert Road.DRIVEWAY in found.road.type
    np.testing.assert_equal(make_sample(found, SMALL), make_sample(scene(), SMALL))


def test_a_scenario_written_by_waymos_class_equals_its_tf_example():
    example, proto = read_scenes([FIXTURES / "official" / f"{kind}.tfrecord.gz" for kind in ("example", "scenario")])
    assert len(proto.lights.state) > 0
    np.testing.assert_equal(make_sample(proto, SMALL), make_sample(example, SMALL))


def test_the_real_records(womd):
    scenes = list(read_scenes(womd))
    assert [found.scenario_id for found in scenes] == ["a3bb37c25ce56418", "637f20cafde22ff8", "ee519cf571686d19"]
    assert [len(found.agent_types) for found in scenes] == [128, 83, 128]
    assert np.bincount(scenes[0].agent_types.astype(int)).tolist() == [0, 119, 8, 1]
    for found in scenes:
        assert ground_truth(found, "num_future_steps: 1 num_waypoints: 1").observed[0, 192, 128] == 1


def test_a_crowded_scenario_keeps_the_agents_that_waymos_converter_keeps():
    crowded = scenario(200, sdc_track_index=199, tracks_to_predict=[{"track_index": 3}])
    crowded.tracks[198].states[10].valid = False
    found = parse_scene(PLACE, crowded.SerializeToString())
    assert found.tracks.x[:, 0].tolist() == [199, 3, *range(197, 71, -1)]


def long_scenario(name):
    """20 seconds with no current step marked, in which the ego drives 1 m a step."""
    states = [{"center_x": step, "valid": True} for step in range(199)]
    return Scenario(scenario_id=name, tracks=[{"object_type": 1, "states": states}]).SerializeToString()


@pytest.mark.parametrize("packed", [False, True])
def test_a_20_second_scene_is_three_windows_wherever_it_is_read(tmp_path, packed):
    path = write_records(tmp_path / "long", [long_scenario("a"), long_scenario("b")])
    if packed:
        path.write_bytes(gzip.compress(path.read_bytes()))
    scenes = list(read_scenes(path))
    assert [found.scenario_id for found in scenes] == ["a-010", "a-060", "a-110", "b-010", "b-060", "b-110"]
    assert [found.tracks.x[0, found.current] for found in scenes] == [10, 60, 110] * 2
    assert ground_truth(scenes[2]).observed[0].any()

    prepare(open_source(path), tmp_path / "prepared", SMALL, workers=1)
    expected = [make_sample(found, SMALL) for found in scenes]
    for dataset in (SceneDataset(path, SMALL), SceneDataset(tmp_path / "prepared", SMALL)):
        np.testing.assert_equal([dataset[position] for position in range(len(dataset))], expected)
    (tmp_path / "ids").write_text("b-060")
    assert SceneDataset(path, SMALL, tmp_path / "ids")[0]["scenario_id"] == "b-060"


@pytest.mark.parametrize(
    "data",
    [encode_example(without_future(scene())), example_without("state/future/"), scenario(2).SerializeToString()],
    ids=["invalid future", "no future keys", "scenario"],
)
def test_the_test_split_has_inputs_but_no_truth(data):
    found = parse_scene(PLACE, data)
    sample = make_sample(found, SMALL)
    assert sample["history"].any()
    assert "true_flow" not in sample
    with pytest.raises(UserError, match="has no future"):
        ground_truth(found)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "neither a tf.Example nor a Scenario"),
        (b"\xff" * 40, "neither a tf.Example nor a Scenario"),
        (example_without("state/"), "no 'state/type'"),
        (example_without("scenario/id"), "no scenario id"),
        (encode_example(replace(scene(), agent_types=scene().agent_types[: scene().ego + 1])), "do not fit the shape"),
        (scenario(2, sdc_track_index=2).SerializeToString(), "no ego vehicle"),
        (scenario(2, steps=10).SerializeToString(), "end before the current step"),
    ],
    ids=range(7),
)
def test_a_record_of_the_wrong_kind_is_named(tmp_path, data, message):
    path = write_records(tmp_path / "mixed", [encode_example(scene()), data])
    with pytest.raises(UserError, match=f"mixed, record 1: .*{message}"):
        list(read_scenes(path))


def test_numbers_that_are_not_finite_are_refused_only_in_valid_states():
    original = straight_scene((1, 5, 5, 0, 0, range(50)))
    original.tracks.x[1, 60] = np.nan
    assert np.isfinite(ground_truth(replace(original)).flow).all()
    original.tracks.x[1, 40] = np.nan
    with pytest.raises(BadRecord, match=r"record 7: .*not a finite number"):
        parse_scene(PLACE, encode_example(original))


def test_skipping_is_opt_in_and_counted(tmp_path, caplog):
    path = corrupt(write_numbered(tmp_path / "three", range(3)), record=1)
    with pytest.raises(UserError, match=r"record 1: corrupt data.*skip_bad"):
        list(read_scenes(path))
    assert [found.scenario_id for found in read_scenes(path, skip_bad=True)] == ids_of([0, 2])
    assert "Bad records skipped: 1" in caplog.text


@pytest.mark.parametrize(
    "data",
    [encode_example(straight_scene(road=[(2, [(0, 0), (9, 0)])], lights=[(4, 5, 0)])), scenario(2).SerializeToString()],
    ids=["example", "scenario"],
)
@seeded
@given(draws=st.data())
def test_a_damaged_message_with_a_good_checksum_is_a_scene_or_a_named_error(data, draws):
    try:
        found = parse_scene(PLACE, draws.draw(damaged(data)))
    except BadRecord as error:
        assert "record 7" in str(error)
    else:
        assert found.tracks.valid[found.ego, found.current]
