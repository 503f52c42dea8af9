import gzip
import io
import tarfile
import tracemalloc
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jobs.occupancy_flow import Waypoints, ground_truth
from jobs.occupancy_flow.challenge.submission import (
    Method,
    decode_prediction,
    encode_prediction,
    pack,
    read_predictions,
    write_shard,
)
from jobs.occupancy_flow.womd.protos import ChallengeSubmission
from launcher import UserError
from tests.occupancy_flow.helpers import SMALL, damaged, scene, seeded

TRUTH = ground_truth(scene(), SMALL)


def read(path):
    return [(message.scenario_id, decode_prediction(message, SMALL, path)) for message in read_predictions(path)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("submission")
    for name in "ab":
        write_shard(folder / name, [encode_prediction(name, TRUTH)], Method("me@example.org"), parameters=13_277_788)
    pack(folder / "entry.tar.gz", [folder / "a", folder / "b"])
    return folder


def test_the_archive_is_laid_out_as_the_challenge_asks(folder):
    with tarfile.open(folder / "entry.tar.gz", "r:gz") as archive:
        assert archive.getnames() == [f"occupancy_flow_submission.binproto-0000{n}-of-00002" for n in range(2)]
        data = archive.extractfile(archive.getnames()[1]).read()
    assert b"\x40\x00\x48\x00\x50\x00\x62\x0313M" in data  # Fields 8, 9 and 10, written although false; then 12.
    assert [prediction.scenario_id for prediction in ChallengeSubmission.FromString(data).scenario_predictions] == ["b"]


def test_values_are_rounded_to_even_and_clipped():
    occupancy = np.float32([[[0, 0.5, 1, 1.2]]])
    flow = np.float32([0.5, 1.5, -2.5, 2.6, 127.5, 300, -128.5, -300]).reshape(1, 1, 4, 2)
    (waypoint,) = encode_prediction("a", Waypoints(occupancy, occupancy, flow)).waypoints
    assert list(zlib.decompress(waypoint.observed_vehicles_occupancy)) == [0, 128, 255, 255]
    assert np.frombuffer(zlib.decompress(waypoint.all_vehicles_flow), np.int8).tolist() == [
        0,
        2,
        -2,
        3,
        127,
        127,
        -128,
        -128,
    ]
    with pytest.raises(UserError, match="scene a holds NaN"):
        encode_prediction("a", Waypoints(occupancy, occupancy, flow * np.nan))


def test_what_is_written_is_read_back(folder):
    expected = Waypoints(TRUTH.observed, TRUTH.occluded, TRUTH.flow.round() + 0)
    np.testing.assert_equal(read(folder / "entry.tar.gz"), [("a", expected), ("b", expected)])
    np.testing.assert_equal(read(folder / "b"), [("b", expected)])


def test_other_peoples_archives_are_read_and_their_gaps_pointed_out(tmp_path, caplog):
    bare = ChallengeSubmission(account_name="me", scenario_predictions=[encode_prediction("a", TRUTH)])
    with tarfile.open(tmp_path / "theirs.tar.gz", "w:gz") as archive:
        archive.add(tmp_path, "results", recursive=False)
        for name, data in (("results/._part", b"\0\5\x16\7"), ("results/part", bare.SerializeToString())):
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    assert len(read(tmp_path / "theirs.tar.gz")) == 1
    assert "num_model_parameters, unique_method_name, uses_camera_data" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "holds no predictions"),
        (b"scenario_id,x,y\n", "not a ChallengeSubmission"),
        (gzip.compress(b"x"), "not a .tar.gz"),
    ],
    ids=["empty", "text", "gzip"],
)
def test_a_file_of_another_kind_is_refused(tmp_path, content, message):
    (tmp_path / "entry").write_bytes(content)
    with pytest.raises(UserError, match=f"entry .*{message}"):
        read(tmp_path / "entry")


def test_grids_of_the_wrong_size_are_refused_without_inflating_them(folder):
    message = encode_prediction("a", TRUTH)
    message.waypoints[1].all_vehicles_flow = zlib.compress(bytes(2**24), 1)
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match="scene a: a grid is not 36 x 27 x 2 bytes"):
            decode_prediction(message, SMALL, folder)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()
    del message.waypoints[1]
    with pytest.raises(UserError, match="2 waypoints instead of 3"):
        decode_prediction(message, SMALL, folder)


@seeded
@given(draws=st.data())
def test_a_damaged_archive_is_refused_or_unharmed(folder, draws):
    (folder / "copy").write_bytes(draws.draw(damaged((folder / "entry.tar.gz").read_bytes())))
    try:
        found = read(folder / "copy")
    except UserError as error:
        assert "copy" in str(error)
    else:
        np.testing.assert_equal(found, read(folder / "entry.tar.gz"))


@seeded
@given(draws=st.data())
def test_a_damaged_shard_is_refused_or_has_the_same_grids(folder, draws):
    (folder / "copy").write_bytes(draws.draw(damaged((folder / "a").read_bytes())))
    try:
        ((_, found),) = read(folder / "copy")
    except UserError as error:
        assert "copy" in str(error)
    else:
        np.testing.assert_equal(found, read(folder / "a")[0][1])
