"""A run refuses another's checkpoint, and ranks write only into the run that they were started for."""

import shutil

import pytest
import torch

import launcher
from launcher.core import checkpoints
from launcher.runs.directory import Run
from tests.support.extras import Line
from tests.support.runs import LINE, attempts, last_checkpoint, make_run, train_here


def test_a_checkpoint_of_another_run_is_refused_and_left_in_place(tmp_path, run):
    other = train_here(tmp_path / "other", config=LINE)
    assert last_checkpoint(other)["run"] == Run(other).identity() is not None
    stranger = shutil.copy(Run(other).checkpoint(8), make_run(run, config=LINE) / "checkpoints")
    for use in (launcher.Trainer(run), lambda: launcher.load_job(run)):
        with pytest.raises(launcher.UserError, match=r"step-000000008\.pt was saved by another run"):
            use()
    assert launcher.load_job(stranger).progress.step == 8


def test_a_copy_of_a_run_and_a_checkpoint_without_identity_open(tmp_path, run):
    copy = Run(shutil.copytree(train_here(run, config=LINE), tmp_path / "copy"))
    assert checkpoints.newest_whole(copy) == (copy.checkpoint(8), {})
    torch.save({key: value for key, value in last_checkpoint(run).items() if key != "run"}, copy.checkpoint(9))
    assert checkpoints.newest_whole(copy) == (copy.checkpoint(9), {})


@pytest.mark.slow
def test_a_branch_goes_on_from_its_parents_checkpoint_under_its_own_identity(tmp_path, run, cli):
    parent = launcher.submit(LINE, {"checkpoint.every_steps": 4}, local=True, run_dir=tmp_path / "parent")
    cli("resume", parent, "--from-step", 4, "--run-dir", run)
    assert attempts(run) == [(4, 8, "completed")]
    assert last_checkpoint(run)["run"] == Run(run).identity() != Run(parent).identity()


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != "heartbeat"}


def test_a_rank_leaves_alone_the_run_that_has_replaced_its_own(run, monkeypatch):
    trainer = launcher.Trainer(make_run(run, {"job": "tests.support.extras:Line"}, LINE))
    fresh = {}

    def replace_the_run(job):
        if job.progress.step == 4:
            shutil.rmtree(run)
            fresh.update(files_in(make_run(run, config=LINE)))

    monkeypatch.setattr(Line, "before_step", replace_the_run)
    with pytest.raises(launcher.UserError, match="replaced by another run"):
        trainer()
    assert files_in(run) == fresh != {}
