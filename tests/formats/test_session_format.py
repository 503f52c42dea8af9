"""A Session's stored run must open in every later launcher. Never remake this example; add new ones."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from tests.contract.commands import assert_same_bits, attempts, curves, exported, notes, python

STORED = Path(__file__).with_name("session-1")

pytestmark = pytest.mark.slow


def test_a_run_that_had_no_supervisor_exports_and_resumes_to_the_result_that_it_would_have_had(run):
    shutil.copytree(STORED / "run", run)
    saved = torch.load(run / "checkpoints" / "step-000000005.pt", weights_only=True)
    assert_same_bits(exported(run), saved["objects"]["model"])
    [result] = [line for line in python(STORED / "train.py", cwd=run, LAUNCHER_RUN=run).splitlines() if line[0] == "["]
    assert json.loads(result) == pytest.approx(json.loads((STORED / "result.json").read_text()), rel=1e-5)
    assert attempts(run) == [(0, 5, "signal"), (5, 9, "completed")]
    assert [line["step"] for line in curves(run)] == [3, 6, 9] and not notes(run)
