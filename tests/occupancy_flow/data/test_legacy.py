import numpy as np
import pytest

from jobs.occupancy_flow import ground_truth, task_config
from jobs.occupancy_flow.data.dataset import SceneDataset, check_dataset
from jobs.occupancy_flow.data.detect import open_source
from jobs.occupancy_flow.raster.sample import input_grid, make_sample
from launcher import UserError
from tests.occupancy_flow.helpers import SMALL, scene

CHALLENGE = task_config()


@pytest.fixture(scope="module")
def arrays():
    """A simulated scene in STrajNet-torch's layout."""
    sample, truth = make_sample(scene(), CHALLENGE), ground_truth(scene(), input_grid(CHALLENGE))
    actors = sample["actors"].astype(float)
    actors[sample["actors_valid"], 4] += scene().tracks.bbox_yaw[scene().ego, 10] - np.pi / 2
    return {
        "ogm": np.unpackbits(sample["history"], axis=-1).astype(bool).transpose(2, 3, 1, 0),
        "vec_flow": sample["flow"],
        "map_image": sample["map"].transpose(1, 2, 0),
        "actors": actors[:48],
        "occl_actors": actors[48:],
        "gt_obs_ogm": truth.observed[..., None] > 0,
        "gt_occ_ogm": truth.occluded[..., None] > 0,
        "gt_flow": truth.flow,
        "origin_flow": truth.flow_origin[..., None],
    }


def assert_same(found, expected, but=()):
    assert found.keys() == expected.keys()
    for key in expected.keys() - {"scenario_id", "actors", *but}:
        assert found[key].dtype == expected[key].dtype and np.array_equal(found[key], expected[key]), key
    difference = found["actors"] - expected["actors"]
    assert abs(np.sin(difference / 2)).max() < 1e-4  # A yaw of pi may come back as -pi.


def test_a_folder_of_samples_reads_like_the_records(tmp_path, arrays):
    np.savez(tmp_path / "00000_0.npz", **arrays)
    assert check_dataset(tmp_path, CHALLENGE) == 1
    found = SceneDataset(tmp_path, CHALLENGE)[0]
    assert found["scenario_id"] == "00000_0"
    assert_same(found, make_sample(scene(), CHALLENGE))
    with pytest.raises(UserError, match=r"grid_height_cells: 256 \(not 36\)"):
        SceneDataset(tmp_path, SMALL)


def test_a_test_sample_has_an_id_and_no_truth(tmp_path, arrays):
    np.savez(tmp_path / "0.npz", **dict(list(arrays.items())[:5]), **{"scenario/id": b"abc"})
    sample = open_source(tmp_path).first_sample(CHALLENGE, skip_bad=False)
    assert sample["scenario_id"] == "abc"
    assert "true_flow" not in sample


def test_bad_files_are_named_or_skipped_and_never_unpickled(tmp_path, arrays, caplog):
    np.savez(tmp_path / "good.npz", **arrays)
    np.savez(tmp_path / "pickled.npz", ogm=np.array([{}]))
    np.savez(tmp_path / "small.npz", ogm=np.zeros(3))
    (tmp_path / "truncated.npz").write_bytes((tmp_path / "small.npz").read_bytes()[:-20])
    for position, name in enumerate(["pickled", "small", "truncated"], 1):
        with pytest.raises(UserError, match=f"{name}.npz, record 0: it is not a whole STrajNet sample"):
            SceneDataset(tmp_path, CHALLENGE)[position]
    assert len(SceneDataset(tmp_path, CHALLENGE, skip_bad=True)) == 1
    assert "Bad records skipped: 3" in caplog.text


def test_strajnets_own_sample_equals_ours_but_for_the_map(womd, real_scene):
    found = SceneDataset(womd / "reference" / "legacy_sample.npz", CHALLENGE)[0]
    assert found["scenario_id"] == real_scene.scenario_id
    assert_same(found, make_sample(real_scene, CHALLENGE), but=["map"])
