"""Runs that a release has stopped or queued go on under today's code."""

import json
import shutil

import numpy as np
import pytest

import launcher
from tests.contract.commands import STOPPED, assert_same_bits, attempts, command, curves, exported, python
from tests.contract.trials import LENGTH, Oracles, Program, Trial
from tests.formats.examples import HERE, copy_site, finding
from tests.support.runs import wait_for_state

pytestmark = pytest.mark.slow

# The release, the run, the step at which it was stopped, and its length.
STOPPED_RUNS = [
    (1, "stopped", 5, 10),  # three ranks: BatchNorm, dropout, uneven micro-batches, clipping and a callback's state
    (2, "runs/job", 6, 9),  # three ranks, each with a generator and a callback's state of its own; ema; a best
    (2, "runs/sharded", 6, 9),  # two ranks under FSDP
    (2, "runs/session", 6, 12),  # three ranks under DDP, inside an epoch, each with a dict of its own; a best
    (2, "runs/lightning", 6, 12),  # a plain loader, inside an epoch
    (2, "runs/lightning-stateful", 6, 12),  # two ranks, inside an epoch
    (2, "runs/trainer", 6, 12),  # the Hugging Face Trainer, inside an epoch
]
IMPORTS = {
    "runs/lightning": "lightning",
    "runs/lightning-stateful": "lightning",
    "runs/trainer": "transformers.trainer",
}


@pytest.mark.parametrize(("number", "name", "stop", "end"), STOPPED_RUNS)
def test_a_stopped_run_opens_exports_and_resumes_to_the_bits_of_its_release(number, name, stop, end, tmp_path, release):
    """Bits differ between processors, so the release runs here too."""
    site, reference = copy_site(number, tmp_path / "today"), copy_site(number, tmp_path / "released")
    run, released, old = site / name, reference / name, finding(release(number))
    status = launcher.status(run)
    assert (status["state"], status["step"], status["total_steps"]) == ("stopped", stop, end)
    assert_same_bits(exported(run), exported(released, **old))

    command("resume", run, cwd=site, WARM_IMPORTS=IMPORTS.get(name, ""))
    command("resume", released, cwd=reference, **old)
    assert attempts(run) == [(0, stop, "signal"), (stop, end, "completed")]
    assert_same_bits(exported(run), exported(released, **old))
    if (released / "checkpoints" / "best.pt").exists():
        assert_same_bits(exported(run, "--best"), exported(released, "--best", **old))
    for line, expected in zip(curves(run), curves(released), strict=True):
        expected.pop("train_loss", None)  # the Trainer's own left out the steps before the stop
        expected = {key: value for key, value in expected.items() if not key.endswith(("_runtime", "_per_second"))}
        assert {key: line[key] for key in expected} == pytest.approx(expected, rel=1e-9)


def test_a_run_of_the_first_release_ends_at_the_result_that_was_stored_with_it(tmp_path):
    run = copy_site(1, tmp_path / "site") / "stopped"
    command("resume", run, cwd=run.parent)
    stored = json.loads((HERE / "release-1" / "stopped-results.json").read_text())
    assert json.loads((run / "results.json").read_text()) == pytest.approx(stored, rel=1e-4)


def test_a_stopped_script_goes_on_from_its_own_checkpoint_and_its_copy_of_the_code(tmp_path, cli):
    site = copy_site(2, tmp_path / "site")
    run = site / "runs" / "script"
    python("count.py", tmp_path, cwd=site)
    (site / "count.py").write_text("raise SystemExit('an edit that came after the submission')")
    cli("resume", run)
    assert [reason for _, _, reason in attempts(run)] == ["signal", "completed"]
    assert "starting from step 3" in (run / "logs" / "rank-0.log").read_text()
    assert (run / "checkpoint.json").read_text() == (tmp_path / "checkpoint.json").read_text()


def test_a_snapshot_of_the_released_occupancy_job_trains_on(tmp_path, release):
    run = copy_site(1, tmp_path / "site") / "flow"
    shutil.copytree(release(1) / "jobs", run / "code" / "jobs")  # as `submit` left it; too large to store
    command("resume", run, "train.steps=2", cwd=tmp_path)
    assert attempts(run) == [(0, 1, "completed"), (1, 2, "completed")]


READ_SCENE = """
import json, pathlib, sys, numpy
from jobs.occupancy_flow import OccupancyFlow

folder = pathlib.Path("prepared").resolve()
task = json.loads((folder / "prepared.json").read_text())["task"]
params = OccupancyFlow.Params(task=task, train=folder, val=folder, model={"name": "strajnet_small"})
numpy.savez(sys.argv[1], **OccupancyFlow(params).val_data()["scenes"][0])
"""


def test_scenes_that_were_prepared_with_box_sizes_read_as_their_release_reads_them(tmp_path, release):
    site = copy_site(2, tmp_path / "site")
    assert "no box sizes" not in python("-c", READ_SCENE, "today.npz", cwd=site)
    python("-c", READ_SCENE, "released.npz", cwd=site, **finding(release(2)))
    ours, theirs = dict(np.load(site / "today.npz")), dict(np.load(site / "released.npz"))
    assert theirs["boxes_valid"].any()
    np.testing.assert_equal({name: ours[name] for name in theirs}, theirs)


@pytest.mark.slurm
def test_a_run_that_a_release_had_queued_goes_on_after_resume(tmp_path, cluster, cli):
    """Its sbatch script and its pickle name modules that are gone, so its job has ended without a step."""
    run = copy_site(1, tmp_path / "site") / "queued"
    cli("resume", run)
    wait_for_state(run, "completed")
    assert attempts(run) == [(0, 10, "completed")]


@pytest.mark.long
@pytest.mark.parametrize(
    "words",
    ["job.yaml", "loop.py steps ema scaler", "loop.py stateful two-optimizers", "loop.py accumulate fork", "tune.py"],
)
def test_other_programs_that_the_latest_release_stops_end_as_they_would_without_launcher(words, tmp_path, release):
    trial = Trial(program := Program(words), tmp_path)
    trial.start("checkpoint.every_steps=6", faults="term:0:forward:6", code=STOPPED, **finding(release(2)))
    trial.resume()
    assert attempts(trial.run) == [(0, 6, "signal"), (6, LENGTH, "completed")]
    trial.assert_ends_as(Oracles(tmp_path).plain(program))
