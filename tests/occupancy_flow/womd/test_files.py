import pytest

from jobs.occupancy_flow.womd.files import check_ids, find_files, read_scenario_ids
from launcher import UserError

SHARDS = [f"training_tfexample.tfrecord-0000{number}-of-00003" for number in range(3)]


@pytest.fixture
def split(tmp_path):
    folder = tmp_path / "training"
    folder.mkdir()
    for name in [*SHARDS, f"{SHARDS[1]}_.gstmp", f"._{SHARDS[0]}", "LICENSE", "ids.txt"]:
        (folder / name).touch()
    return folder


@pytest.mark.parametrize(
    "spelling",
    ["training", "training/training_tfexample.tfrecord@3", "training/training_*", "train*", "**/train*-of-*"],
)
def test_every_spelling_finds_the_shards_and_nothing_stray(split, spelling):
    assert find_files(split.parent / spelling) == [split / name for name in SHARDS]


def test_a_list_keeps_its_order_and_names_each_file_once(split):
    assert [file.name for file in find_files([split / SHARDS[2], str(split)])] == [SHARDS[2], *SHARDS[:2]]


def test_a_missing_shard_is_named(split):
    (split / SHARDS[1]).unlink()
    with pytest.raises(UserError, match=f"needs {SHARDS[1]}"):
        find_files(split / "training_tfexample.tfrecord@3")
    with pytest.raises(UserError, match="holds 2 of the 3 shards") as caught:
        find_files(split)
    assert len(find_files(str(caught.value).split("'")[1])) == 2
    for name in (SHARDS[0], SHARDS[2]):
        (split / name).rename(split / f"{name}.gz")
    with pytest.raises(UserError, match="holds 2 of the 3 shards"):
        find_files(split)


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("nowhere", "No data is at"),
        ("training/*.gstmp", "No data is at"),
        (".", "holds no .tfrecord"),
        ("x@0", "No data"),
    ],
)
def test_finding_nothing_is_an_error(split, path, message):
    with pytest.raises(UserError, match=message):
        find_files(split.parent / path)


def test_id_lists_may_come_from_windows(tmp_path):
    (tmp_path / "ids.txt").write_bytes(b"\xef\xbb\xbfa3bb37\r\n\r\n 7c81c9 \r\n\n")
    assert read_scenario_ids(tmp_path / "ids.txt") == {"a3bb37", "7c81c9"}


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"\n", "lists no"), (b"a\nb,c\n", "line 2"), (b"a\na\n", r"1 repeated \(a\)"), (b"\xff\xfe", "as UTF-8")],
)
def test_a_bad_id_list_is_refused(tmp_path, content, message):
    (tmp_path / "ids.txt").write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_scenario_ids(tmp_path / "ids.txt")


def test_every_kind_of_id_fault_is_counted():
    with pytest.raises(UserError, match=r"in it: 1 repeated \(a\); 4 missing \(c, d, e, \.\.\.\); 1 extra \(b\)\. Fix"):
        check_ids("aab", set("acdef"), "it", "Fix")
