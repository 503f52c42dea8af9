import gzip
import logging
import pickle

import numpy as np
import pytest

from jobs.occupancy_flow import progress, task_config
from jobs.occupancy_flow.data import raw
from jobs.occupancy_flow.data.dataset import SceneDataset, check_dataset
from jobs.occupancy_flow.raster.sample import make_sample
from jobs.occupancy_flow.simulate import write_scenes
from launcher import UserError
from tests.occupancy_flow.helpers import SMALL, corrupt, ids_of, scene, without_future, write_numbered


@pytest.fixture
def split(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    write_numbered(tmp_path / "split" / "a.tfrecord", range(3))
    write_numbered(tmp_path / "split" / "b.tfrecord", range(3, 5))
    return tmp_path / "split"


def ids_in(dataset):
    return [dataset[position]["scenario_id"] for position in range(len(dataset))]


def test_any_scene_can_be_read_at_once_in_any_process(split):
    dataset = pickle.loads(pickle.dumps(SceneDataset(split, SMALL)))
    assert ids_in(dataset) == ids_of(range(5))
    np.testing.assert_equal(dataset[3], make_sample(scene(3), SMALL))


def test_the_index_is_built_once_outside_the_data_and_again_when_a_file_changes(split, monkeypatch):
    assert check_dataset(split, SMALL) is None
    SceneDataset(split, SMALL)
    assert sorted(path.name for path in split.iterdir()) == ["a.tfrecord", "b.tfrecord"]
    with monkeypatch.context() as patch:
        patch.delattr(raw, "record_places")
        assert len(SceneDataset(split, SMALL)) == check_dataset(split, SMALL) == 5
    write_numbered(split / "b.tfrecord", [7])
    assert ids_in(SceneDataset(split, SMALL)) == ids_of([0, 1, 2, 7])


def test_a_damaged_or_unwritable_cache_only_costs_time(split, tmp_path, monkeypatch, caplog):
    SceneDataset(split, SMALL)
    (index,) = (tmp_path / "cache").rglob("*.npz")
    index.write_bytes(index.read_bytes()[:100])
    assert len(SceneDataset(split, SMALL)) == 5
    monkeypatch.setenv("XDG_CACHE_HOME", str(index))
    assert len(SceneDataset(split, SMALL)) == 5
    assert "XDG_CACHE_HOME" in caplog.text


def test_indexing_reports_from_within_a_file(split, monkeypatch, caplog):
    monkeypatch.setattr(progress, "REPORT_SECONDS", 0)
    with caplog.at_level(logging.INFO, logger="jobs"):
        SceneDataset(split / "a.tfrecord", SMALL)
    assert caplog.messages == ["Indexing files: 0 of 1"] * 3


def test_corrupt_data_is_an_error_when_read_or_else_skipped_and_counted(split, caplog):
    corrupt(split / "b.tfrecord", record=1)
    dataset = SceneDataset(split, SMALL)  # It has read only headers so far.
    with pytest.raises(UserError, match=r"b\.tfrecord, record 1: corrupt data"):
        dataset[4]
    for _ in ("scanned", "cached"):
        caplog.clear()
        assert ids_in(SceneDataset(split, SMALL, skip_bad=True)) == ids_of(range(4))
        assert "Bad records skipped: 1" in caplog.text


def test_a_truncated_file_is_found_by_the_index(split):
    (split / "b.tfrecord").write_bytes((split / "b.tfrecord").read_bytes()[:-9])
    with pytest.raises(UserError, match=r"b\.tfrecord, record 1: the file is truncated"):
        SceneDataset(split, SMALL)


def test_an_id_list_chooses_scenes_and_must_be_met(split, tmp_path):
    (tmp_path / "ids").write_text("\r\n".join(ids_of([4, 1])))
    assert ids_in(SceneDataset(split, SMALL, tmp_path / "ids")) == ids_of([1, 4])
    with pytest.raises(UserError, match="1 missing"):
        SceneDataset(split / "a.tfrecord", SMALL, tmp_path / "ids")


def gzipped(split):
    """The same scenes, with the first file under gzip."""
    plain = split / "a.tfrecord"
    plain.with_suffix(".tfrecord.gz").write_bytes(gzip.compress(plain.read_bytes(), 1))
    plain.unlink()
    return split


@pytest.mark.parametrize("cache", ["writable", "unwritable"])
def test_gzipped_records_are_read_in_any_order(split, monkeypatch, caplog, cache):
    if cache == "unwritable":
        monkeypatch.setenv("XDG_CACHE_HOME", str(split / "b.tfrecord"))
    dataset = SceneDataset(gzipped(split), SMALL)
    for number in (2, 4, 0, 1):
        np.testing.assert_equal(dataset[number], make_sample(scene(number), SMALL))
    assert caplog.text.count("cannot be unpacked") == (cache == "unwritable")
    assert sorted(path.name for path in split.iterdir()) == ["a.tfrecord.gz", "b.tfrecord"]


def test_a_gzipped_file_that_was_cut_short_is_named_or_gives_its_whole_records(split):
    packed = gzipped(split) / "a.tfrecord.gz"
    packed.write_bytes(packed.read_bytes()[:-2000])
    with pytest.raises(UserError, match=r"a\.tfrecord\.gz, record 2: the gzip stream is damaged"):
        SceneDataset(split, SMALL)
    assert ids_in(SceneDataset(split, SMALL, skip_bad=True)) == ids_of([0, 1, 3, 4])


def test_a_replaced_gzipped_file_is_unpacked_again(split):
    assert ids_in(SceneDataset(gzipped(split), SMALL))[:3] == ids_of(range(3))
    write_numbered(split / "a.tfrecord", [7, 6, 5])
    assert ids_in(SceneDataset(gzipped(split), SMALL))[:3] == ids_of([7, 6, 5])


@pytest.mark.parametrize("attempt", [check_dataset, lambda *arguments: SceneDataset(*arguments)[0]])
def test_data_that_cannot_be_trained_on_is_refused_with_the_way_out(split, tmp_path, attempt):
    with pytest.raises(UserError, match="test split"):
        attempt(write_scenes(tmp_path / "test", [without_future(scene())]), SMALL)
    (split / "0.npz").touch()
    with pytest.raises(UserError, match="one kind of data"):
        attempt(split, task_config())
