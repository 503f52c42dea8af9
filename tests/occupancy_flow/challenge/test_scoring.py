import json
from dataclasses import replace

import numpy as np
import pytest
from typer.testing import CliRunner

from jobs.occupancy_flow import Waypoints, ground_truth, score
from jobs.occupancy_flow.challenge.scoring import score_submission
from jobs.occupancy_flow.challenge.submission import Method, encode_prediction, pack, write_shard
from jobs.occupancy_flow.cli import app
from jobs.occupancy_flow.data.detect import open_source
from jobs.occupancy_flow.data.prepare import prepare
from jobs.occupancy_flow.metrics import METRICS
from jobs.occupancy_flow.simulate import write_scenes
from launcher import UserError
from tests.occupancy_flow.helpers import SMALL, ids_of, scene, without_future, write_numbered


def prediction(number):
    """Perfect at the first waypoint and stuck there, in values that quantising leaves alone."""
    observed, occluded, flow = (grid[:1].repeat(3, axis=0) for grid in ground_truth(scene(number), SMALL)[:3])
    return Waypoints(observed, occluded * np.float32(51 / 255), flow.round())


def submission(folder, numbers):
    for shard, number in enumerate(numbers):
        write_shard(
            folder / str(shard), [encode_prediction(scene(number).scenario_id, prediction(number))], Method("me"), 1
        )
    pack(folder / "entry.tar.gz", [folder / str(shard) for shard in range(len(numbers))])
    return folder / "entry.tar.gz"


@pytest.fixture
def source(tmp_path):
    return open_source([write_numbered(tmp_path / "a", [1, 2]), write_numbered(tmp_path / "b", [4])])


def test_scores_are_means_over_scenes_in_any_order_and_from_any_source(tmp_path, source):
    entry = submission(tmp_path, [4, 1, 2])
    result = score_submission(entry, source, SMALL, workers=1)
    scores = [score(ground_truth(scene(number), SMALL), prediction(number)) for number in (1, 2, 4)]
    assert result["scenes"] == 3
    assert result["overall"] == pytest.approx({name: np.mean([each[name] for each in scores]) for name in METRICS})
    first, second, third = (waypoint["vehicles_observed_iou"] for waypoint in result["waypoints"])
    assert 1 == first > max(second, third)

    prepare(source, tmp_path / "prepared", SMALL, workers=1)
    assert score_submission(entry, open_source(tmp_path / "prepared"), SMALL, workers=1) == result


@pytest.mark.parametrize(
    ("predicted", "listed", "message"),
    [
        ([1, 2], None, "entry.tar.gz: 1 missing"),
        ([0, 1, 2, 4], None, "entry.tar.gz: 1 extra"),
        ([1, 2, 4, 4], None, "entry.tar.gz: 1 repeated"),
        ([1, 2], [1, 4], "entry.tar.gz: 1 missing .* 1 extra"),
        ([0, 1], [0, 1], "more files: 1 missing"),
    ],
)
def test_ids_that_do_not_match_are_refused(tmp_path, source, predicted, listed, message):
    ids = listed and frozenset(ids_of(listed))
    with pytest.raises(UserError, match=message):
        score_submission(submission(tmp_path, predicted), source, SMALL, ids, workers=1)


def test_the_wrong_split_or_task_is_refused(tmp_path, source):
    entry = submission(tmp_path, [1, 2, 4])
    with pytest.raises(UserError, match="test split"):
        score_submission(entry, open_source(write_scenes(tmp_path / "test", [without_future(scene(1))])), SMALL)
    with pytest.raises(UserError, match=r"not 40 x 27 bytes.*--task"):
        score_submission(entry, source, replace(SMALL, grid_height_cells=40), workers=1)


def test_the_command_prints_a_table_or_json(tmp_path, source):
    (tmp_path / "ids").write_text("\n".join(ids_of([1, 2])))
    (tmp_path / "task").write_text(str(SMALL))
    arguments = [
        "score",
        submission(tmp_path, [1, 2]),
        tmp_path / "a",
        "--ids",
        tmp_path / "ids",
        "--task",
        tmp_path / "task",
    ]
    table, text = (CliRunner().invoke(app, [*map(str, arguments), *more]).stdout for more in ([], ["--json"]))
    overall = json.loads(text)["overall"]
    assert table.split("overall")[1].split() == [f"{overall[name]:.4f}" for name in METRICS]
