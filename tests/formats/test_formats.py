"""What a released launcher stored must open in every later one. Never remake these examples; add new ones."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch

import launcher
from tests.formats.examples import FOLDER, PYTHON, finding
from tests.support.runs import attempts, metrics
from tests.support.scripts import reasons, starts

HERE = Path(__file__).parent


@pytest.fixture
def stored(run):
    """Stopped twice, the second time at step 6 of 12 with a validation due."""
    return shutil.copytree(HERE / "run-format-1", run)


def test_a_format_1_run_resumes_to_the_result_that_it_would_have_had(stored):
    assert attempts(stored) == [(0, 3, "signal"), (3, 6, "signal")]
    assert launcher.load_job(stored).progress.step == 6
    assert launcher.Trainer(stored)()
    expected = json.loads((HERE / "run-format-1-results.json").read_text())
    assert json.loads((stored / "results.json").read_text()) == pytest.approx(expected, rel=1e-5)
    assert [line["step"] for line in metrics(stored)] == [2, 3, 4, 6, 8, 9, 10, 12]


def test_a_newer_format_is_refused_by_name(stored):
    [path] = (stored / "checkpoints").iterdir()
    torch.save(torch.load(path, weights_only=True) | {"format": 99}, path)
    with pytest.raises(launcher.UserError, match=r"step-000000006\.pt has format 99.*Upgrade"):
        launcher.load_job(stored)
    (stored / "config.json").write_text('{"format": 99}')
    with pytest.raises(launcher.UserError, match=r"config\.json has format 99.*Upgrade"):
        launcher.status(stored)


def test_a_key_of_a_newer_launcher_leaves_a_run_readable_and_only_running_it_asks_for_an_upgrade(stored, cli):
    path = stored / "events" / "submission-0002.config.json"
    config = json.loads(path.read_text())
    path.write_text(json.dumps(config | {"train": config["train"] | {"from_the_future": 3}}))
    with (stored / "events" / "attempt-0002.jsonl").open("a") as file:
        file.write('{"event": "teleported", "time": 1}\n')
    assert launcher.status(stored)["step"] == 6 and "stopped" in cli("status", stored).stdout
    assert "from_the_future" in Path(cli("report", stored).stdout.strip()).read_text()
    with pytest.raises(launcher.UserError, match=r"train\.from_the_future=3.*Upgrade launcher"):
        launcher.resume(stored)


def test_the_first_release_asks_for_an_upgrade_at_a_commands_run(release, cli):
    released = os.environ | finding(release(1))
    refused = cli("status", HERE / "run-format-2", env=released, check=False)
    assert refused.returncode == 2 and "has format 2; this launcher reads up to 1. Upgrade" in refused.stderr


def test_a_stopped_run_of_a_command_goes_on_from_its_own_copy_of_the_code(run, cli, tmp_path):
    shutil.copytree(HERE / "run-format-2", run)
    for path in (run / "config.json", run / "code" / ".origins.json"):
        path.write_text(path.read_text().replace(FOLDER, str(tmp_path)).replace(PYTHON, sys.executable))
    cli("resume", run)
    assert (starts(run), reasons(run)) == ([0, 3], ["signal", "completed"]) and (run / "state").read_text() == "6"


@pytest.mark.parametrize(("name", "fault"), [("rescued", ""), ("validating", "none")])
def test_a_survivors_checkpoint_and_half_a_validation_go_on(run, monkeypatch, name, fault):
    shutil.copytree(HERE / "recovery-1" / name, run)
    monkeypatch.setenv("FAULT", fault)
    launcher.Trainer(run)()
    expected = json.loads((HERE / "recovery-1" / "metrics.json").read_text())
    for line, wanted in zip(metrics(run), expected, strict=True):
        assert {key: line[key] for key in wanted} == pytest.approx(wanted, rel=1e-5)
    assert [path.name for path in (run / "checkpoints").iterdir()] == ["step-000000006.pt"]
