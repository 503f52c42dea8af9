import gzip
import struct
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jobs.occupancy_flow.womd import records
from jobs.occupancy_flow.womd.records import Skips, is_gzip, read_record, read_records, record_places
from launcher import UserError
from tests.occupancy_flow.helpers import corrupt, damaged, seeded, write_records

RECORDS = [b"first" * 30, b"", b"third" * 40, bytes(range(200))]


def read(path, skips=None, **options):
    return [data for _, data in read_records(path, skips or Skips(), **options)]


@pytest.fixture
def path(tmp_path):
    return write_records(tmp_path / "four.tfrecord", RECORDS)


def test_records_are_written_as_tensorflow_writes_them(tmp_path):
    assert (
        write_records(tmp_path / "one", [b"scene"]).read_bytes().hex() == "0500000000000000eab2043e7363656e65c3064e32"
    )


def test_streaming_and_random_access_agree(path):
    assert read(path) == RECORDS
    assert [read_record(place) for place in reversed(list(record_places(path)))] == RECORDS[::-1]


def test_gzip_is_found_by_content(path):
    path.write_bytes(gzip.compress(path.read_bytes()))
    assert read(path) == RECORDS


def test_a_length_that_looks_like_gzip_is_not_taken_for_it(tmp_path):
    path = write_records(tmp_path / "plain", [bytes(0x088B1F)])
    assert path.read_bytes().startswith(b"\x1f\x8b\x08")
    assert not is_gzip(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: b"", "record 0: the file is empty"),
        (lambda data: b"<html>Access denied</html>", "record 0: this is not a TFRecord file"),
        (lambda data: data[:-1], "record 3: the file is truncated"),
        (lambda data: data + b"abc", "record 4: the file is truncated"),
        (lambda data: data[:166] + b"\1" + data[167:], "record 1: corrupt header"),
        (lambda data: data[:200] + b"?" + data[201:], "record 2: corrupt data"),
        (lambda data: gzip.compress(data)[:-30], "record 3: the gzip stream is damaged"),
    ],
)
def test_damage_is_named_with_its_file_and_record(path, change, message):
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(UserError, match=f"four.tfrecord, {message}"):
        read(path)


@pytest.mark.parametrize(("length", "wrap"), [(2**60, bytes), (2**60, gzip.compress), (2**25, bytes)])
def test_an_absurd_length_is_refused_before_memory_is_taken(tmp_path, length, wrap):
    packed = struct.pack("<Q", length)
    (tmp_path / "absurd").write_bytes(wrap(packed + records._checksum(packed) + bytes(100)))
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match="absurd, record 0"):
            read(tmp_path / "absurd")
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


def test_skipping_goes_on_after_bad_data_and_ends_at_a_bad_header(path):
    corrupt(corrupt(path, record=0), record=3, byte=0)
    skips = Skips(allowed=True)
    assert read(path, skips) == RECORDS[1:3]
    assert [error.split(", ")[1][:8] for error in skips.errors] == ["record 0", "record 3"]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_records(tmp_path_factory.mktemp("damaged") / "original", RECORDS)


@pytest.mark.parametrize("wrap", [bytes, lambda data: gzip.compress(data, mtime=0)], ids=["plain", "gzip"])
@seeded
@given(draws=st.data())
def test_a_damaged_file_never_gives_wrong_data(original, wrap, draws):
    copy = original.with_name("copy")
    copy.write_bytes(draws.draw(damaged(wrap(original.read_bytes()))))
    skips = Skips(allowed=True)
    found = read(copy, skips)
    assert found == [data for data in RECORDS if data in found]
    if skips.errors:
        with pytest.raises(UserError, match=r"copy, record \d"):
            read(copy)
    else:  # A cut between two records cannot be seen, and gzip has bytes that do not matter.
        assert found == RECORDS[: len(found)]
        assert found == RECORDS or original.read_bytes().startswith(copy.read_bytes())


@seeded
@given(draws=st.data(), step=st.integers(20, 400))
def test_spans_share_out_each_record_and_each_error_once(original, draws, step):
    copy = original.with_name("copy")
    copy.write_bytes(draws.draw(damaged(original.read_bytes())))
    whole, parts = Skips(allowed=True), Skips(allowed=True)
    spans = [range(start, start + step) for start in range(0, copy.stat().st_size + 1, step)]
    assert [data for span in spans for data in read(copy, parts, span=span)] == read(copy, whole)
    assert parts.errors == whole.errors
