"""What a released launcher stored must open in every later one. Never remake these examples; add new ones."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import launcher
from tests.support.runs import attempts, metrics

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
    torch.save(torch.load(path, weights_only=True) | {"format": 2}, path)
    with pytest.raises(launcher.UserError, match=r"step-000000006\.pt has format 2.*Upgrade"):
        launcher.load_job(stored)
    (stored / "config.json").write_text('{"format": 3}')
    with pytest.raises(launcher.UserError, match=r"config\.json has format 3.*Upgrade"):
        launcher.status(stored)
