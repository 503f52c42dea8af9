import json
import os
import shutil
from pathlib import Path

import pytest

import launcher
from launcher.actions.cleaning import clean, plan_cleaning
from launcher.runs.directory import Run
from launcher.runs.disk import bytes_freed_by, size
from launcher.slurm.status import status_of
from launcher.supervisor.claims import claim
from tests.support.extras import Line
from tests.support.results import finished
from tests.support.runs import LINE, attempts, make_run
from tests.support.training import train

IN_PARTS = Path(__file__).parents[1] / "formats" / "checkpoint-format-2"


@pytest.fixture
def trained(run):
    """It has the checkpoints 1 to 8, of which 1 is the best."""
    checkpoints = {"every_steps": 1, "keep": 8, "best": "val/same/loss", "best_mode": "max"}
    return Run(train(run, Line, {"checkpoint": checkpoints, "validation.every_steps": 1}))


def test_status_counts_each_file_once_and_follows_no_link_to_data(tmp_path, command):
    run = finished(tmp_path / "runs/a", [])
    before = launcher.status(run.path)["disk"]["total_bytes"]
    (tmp_path / "data").mkdir()
    (tmp_path / "data/big").write_bytes(bytes(9_000_000))
    (run.path / "data").symlink_to(tmp_path / "data")
    run.checkpoint(1).write_bytes(bytes(2_000_000))
    os.link(run.checkpoint(1), run.path / "again.pt")
    disk = {"total_bytes": before + 2_000_000, "checkpoint_bytes": 2_000_000}
    assert json.loads(command("status", "a", "--json"))["disk"] == disk
    assert json.loads(command("status", "--json", "--disk"))[0]["disk"] == disk
    assert "2 MB, of which checkpoints 2 MB" in command("status", "a") and "2 MB" in command("status", "--disk")
    assert bytes_freed_by([run.checkpoint(1)]) == 0
    assert bytes_freed_by([run.checkpoint(1), run.path / "again.pt"]) == 2_000_000
    assert [size(each) for each in (0, 999, 999_600, 12.34e9, 5e12)] == ["0 B", "999 B", "1 MB", "12.3 GB", "5.00 TB"]


def test_clean_shows_first_and_spares_the_best_the_last_and_what_is_not_ours(trained, command):
    (trained.checkpoints / "chosen.pt").symlink_to(trained.checkpoint(3).name)
    (trained.checkpoints / "step-4.pt").write_text("a script's own")
    trained.recovery_mark(5).touch()
    for step in (1, 6):
        evaluation = finished(trained.path / "evals" / str(step), [])
        os.link(trained.checkpoint(step), evaluation.checkpoint(step))
    before = set(trained.path.rglob("*"))
    for flags in ([], ["--dry-run", "--yes"]):
        shown = command("clean", trained.path, *flags)
        assert "Nothing was removed" in shown and set(trained.path.rglob("*")) == before
    command("clean", trained.path, "--yes")
    removed = before - set(trained.path.rglob("*"))
    listed = {trained.path / line.split()[1] for line in shown.splitlines() if line.startswith("  remove")}
    assert listed == {*map(trained.checkpoint, (2, 4, 5, 6, 7)), evaluation.checkpoint(6)}
    assert removed == listed | {trained.recovery_mark(5)}
    assert "nothing to remove" in command("clean", trained.path)


def test_clean_spares_the_best_without_its_link_and_the_last_whole_one(trained, command):
    trained.best_checkpoint.unlink()
    os.truncate(trained.checkpoint(8), 100)
    command("clean", trained.path, "--yes")
    assert trained.checkpoint_steps() == [1, 7, 8]


def test_clean_spares_what_a_new_run_is_to_start_from(trained, command):
    make_run(trained.path.with_name("tune"), {"train.init_from": str(trained.checkpoint(4))}, LINE)
    command("clean", trained.path, "--yes")
    assert trained.checkpoint_steps() == [1, 4, 8]


def test_clean_never_touches_a_live_run_nor_one_that_was_resumed_while_it_asked(trained, command):
    [plan] = plan_cleaning([trained])
    claim(status_of(trained), "local")
    assert plan.remove and not clean(plan)
    assert "left alone: it is pending" in command("clean", trained.path, "--yes")
    assert len(trained.checkpoint_steps()) == 8


@pytest.mark.parametrize("kind", ["sharded", "base"])
def test_clean_removes_only_the_parts_that_no_checkpoint_needs(run, command, kind):
    stored = Run(shutil.copytree(IN_PARTS / kind, run))
    needed = set(stored.checkpoint_parts.rglob("*"))
    (stored.checkpoint_parts / "step-000000001-0").mkdir()
    (stored.checkpoint_parts / "step-000000001-0/shard").touch()
    command("clean", run, "--yes")
    assert set(stored.checkpoint_parts.rglob("*")) == needed
    launcher.Trainer(run)()
    assert attempts(run)[-1] == (3, 6, "completed")
