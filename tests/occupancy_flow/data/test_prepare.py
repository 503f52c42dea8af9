import gzip
import json
import os
import shutil
import signal
import subprocess
import time

import numpy as np
import pytest

from jobs.occupancy_flow import read_scenes, task_config
from jobs.occupancy_flow.data import raw
from jobs.occupancy_flow.data.dataset import SceneDataset, check_dataset
from jobs.occupancy_flow.data.detect import open_source
from jobs.occupancy_flow.data.prepare import prepare
from jobs.occupancy_flow.raster.sample import make_sample
from jobs.occupancy_flow.womd.records import Skips
from launcher import UserError
from tests.occupancy_flow.helpers import (
    FIXTURES,
    SMALL,
    command,
    corrupt,
    ids_of,
    occupancy_flow,
    scene,
    write_numbered,
)


@pytest.fixture
def split(tmp_path):
    for shard, numbers in enumerate([[0, 1], [2], [3, 4]]):
        write_numbered(tmp_path / "split" / f"training_tfexample.tfrecord-0000{shard}-of-00003", numbers)
    return tmp_path / "split"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "prepared"


def run(split, out, config=SMALL, **options):
    return prepare(open_source(split), out, config, workers=1, **options)


def shard_times(out):
    return [path.stat().st_mtime_ns for path in sorted(out.glob("shard-*"))]


def assert_holds(out, numbers):
    expected = [make_sample(scene(number), SMALL) for number in numbers]
    dataset = SceneDataset(out, SMALL)
    np.testing.assert_equal([dataset[position] for position in range(len(dataset))], expected)
    np.testing.assert_equal(list(open_source(out).samples(SMALL, None, Skips())), expected)


def test_prepared_samples_equal_raw_ones_also_from_gzip_and_after_a_move(split, out):
    first = min(split.iterdir())
    first.write_bytes(gzip.compress(first.read_bytes(), 1))
    run(split, out)
    moved = out.rename(out.with_name("moved"))
    assert check_dataset(moved, SMALL) == 5
    assert_holds(moved, range(5))


def test_format_1_stays_readable():
    stored = SceneDataset(FIXTURES / "prepared-1", SMALL)[0]
    expected = make_sample(next(read_scenes(FIXTURES / "official" / "example.tfrecord.gz")), SMALL)
    assert stored.pop("map").shape == expected.pop("map").shape  # Its pixels may change with Pillow.
    np.testing.assert_allclose(stored.pop("actors"), expected.pop("actors"), atol=1e-5)
    np.testing.assert_equal(stored, expected)


def test_a_large_file_is_shared_out_in_order(tmp_path, out, monkeypatch):
    monkeypatch.setattr(raw, "_SMALLEST_PIECE_BYTES", 2**17)
    run(write_numbered(tmp_path / "large", range(5)), out)
    assert len(shard_times(out)) > 3
    assert_holds(out, range(5))


def test_an_id_list_chooses_scenes_and_must_be_met(split, out):
    run(split, out, ids=frozenset(ids_of([0, 4])))
    assert_holds(out, [0, 4])
    with pytest.raises(UserError, match=r"1 missing \(abc\)"):
        run(split, out.with_name("other"), ids=frozenset(["abc", *ids_of([0])]))


def test_a_bad_record_stops_the_work_until_it_is_skipped_or_replaced(split, out, caplog):
    last = corrupt(max(split.iterdir()), record=0)
    with pytest.raises(UserError, match="00002-of-00003, record 0: corrupt data"):
        run(split, out)
    with pytest.raises(UserError, match="only partly prepared"):
        check_dataset(out, SMALL)
    written = shard_times(out)

    assert len(run(split, out, skip_bad=True).skipped) == 1
    assert "Bad records skipped: 1" in caplog.text
    assert_holds(out, [0, 1, 2, 4])

    write_numbered(last, [3, 4])
    run(split, out, skip_bad=True)
    assert_holds(out, range(5))
    assert shard_times(out)[:2] == written


def test_other_work_in_the_folder_is_never_overwritten(split, out):
    run(split, out)
    with pytest.raises(UserError, match=r"prepared with .*num_waypoints: 3 \(not 8\)"):
        run(split, out, task_config())
    with pytest.raises(UserError, match="other files"):
        run(min(split.iterdir()), out)
    with pytest.raises(UserError, match="holds other things"):
        run(split, split)
    assert_holds(out, range(5))


def test_another_config_or_format_is_refused(split, out):
    run(split, out)
    with pytest.raises(UserError, match=r"prepared with .*pixels_per_meter: 0.45 \(not 3.2\)"):
        SceneDataset(out, task_config())
    (out / "prepared.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(UserError, match="prepared in format 2"):
        SceneDataset(out, SMALL)


@pytest.mark.parametrize("name", ["shard-00001.bin", "index.npz"])
def test_a_lost_file_is_named_and_restored(split, out, name):
    run(split, out)
    (out / name).unlink()
    with pytest.raises(UserError, match=f"{name} is missing"):
        SceneDataset(out, SMALL)
    run(split, out)
    assert_holds(out, range(5))


def test_a_shard_that_was_cut_short_is_named_and_restored(split, out):
    run(split, out)
    os.truncate(out / "shard-00002.bin", SceneDataset(out, SMALL)._places[4, 2])
    with pytest.raises(UserError, match=r"shard-00002\.bin, record 1: the file is truncated"):
        list(open_source(out).samples(SMALL, None, Skips()))
    (out / "shard-00002.bin").unlink()
    run(split, out)
    assert_holds(out, range(5))


@pytest.mark.slow
def test_the_command_continues_after_a_kill(tmp_path, out, real_python):
    first = write_numbered(tmp_path / "split" / "00.tfrecord", range(8))
    for number in range(1, 12):
        shutil.copy(first, first.with_stem(f"{number:02d}"))
    arguments = ["prepare", first.parent, "--out", out, "--task", SMALL, "--workers", 2]
    with subprocess.Popen(command(*arguments), start_new_session=True, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not any(out.glob("receipts/*.npz")):
            time.sleep(0.005)
        os.killpg(process.pid, signal.SIGKILL)
    assert not (out / "index.npz").exists()
    done = out / f"shard-{next(out.glob('receipts/*.npz')).name[:5]}.bin"
    written = done.stat().st_mtime_ns

    result = occupancy_flow(*arguments, cwd=tmp_path)
    assert "Continuing" in result.stderr
    assert "Prepared 96 scenes" in result.stdout
    assert done.stat().st_mtime_ns == written
    assert not list(out.rglob(".*"))
    assert [sample["scenario_id"] for sample in open_source(out).samples(SMALL, None, Skips())] == ids_of(range(8)) * 12


@pytest.mark.slurm
def test_the_command_runs_as_an_array(cluster, split, out, tmp_path):
    arguments = ["--out", out, "--task", SMALL, "--cluster", os.environ["LAUNCHER_CLUSTER"]]
    occupancy_flow("prepare", split / "training_tfexample.tfrecord@3", *arguments, cwd=tmp_path)
    assert len(list(out.glob("slurm/*/*_result.pkl"))) == 3
    assert_holds(out, range(5))
