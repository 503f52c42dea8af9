"""Arrays that the first release's `map_shards` queued run today's code, while the released command waits for them."""

import json
import subprocess
import sys

import pytest
import torch

from jobs.occupancy_flow import read_scenes
from tests.formats.examples import finding, queue
from tests.support.runs import last_checkpoint
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.slurm]

# Prints a UserError as its message, and the index of a prepared shard as its scenario ids.
READ_RESULT = """
import json, pickle, sys
from launcher import UserError

outcome, value = pickle.load(sys.stdin.buffer)
assert outcome == "success", value
if isinstance(value, UserError):
    print(json.dumps(str(value)))
else:
    [(number, result)] = value
    print(json.dumps([number, result.ids.astype(str).tolist() if hasattr(result, "ids") else result]))
"""


@pytest.fixture
def results_of(cluster, release):
    """Runs the stored array under a folder, and gives each task's result as the released code reads it."""

    def run(folder):
        queue(cluster, folder)
        wait_until(lambda: not cluster("squeue", "--noheader"), "the array to end", pause=0.3)
        paths = sorted(folder.rglob("*_result.pkl"))
        assert paths, [log.read_text() for log in folder.rglob("*_log.out")]
        read = [sys.executable, "-P", "-c", READ_RESULT]
        return [json.loads(subprocess.check_output(read, input=p.read_bytes(), env=finding(release))) for p in paths]

    return run


@pytest.fixture
def scenario_id(site):
    return next(read_scenes(site / "raw" / "0.tfrecord.gz")).scenario_id


def test_a_function_of_the_user(site, results_of):
    assert results_of(site / "factorials") == [[0, 6], [1, 24], [2, 120]]


def test_prepare_from_a_whole_file_and_a_damaged_one(site, results_of, scenario_id):
    whole, damaged = results_of(site / "preparing-raw")
    assert whole == [0, [scenario_id]]
    assert scenario_id.encode() in (site / "preparing-raw" / "shard-00000.bin").read_bytes()
    assert damaged.startswith(str(site / "raw" / "1.tfrecord"))


def test_prepare_from_npz_samples(site, results_of):
    assert results_of(site / "preparing-legacy") == [[0, ["empty"]]]


def test_predict_from_prepared_scenes(site, results_of, scenario_id):
    [parts] = (site / "predicting").iterdir()
    torch.save(last_checkpoint(site / "flow")["model"], parts / "weights.pt")  # as `predict` left it
    assert results_of(parts) == [[0, [scenario_id]]]
    assert scenario_id.encode() in (parts / "00000.binproto").read_bytes()
