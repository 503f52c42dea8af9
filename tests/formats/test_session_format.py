"""A Session's stored run must open in every later launcher. Never remake this example; add new ones."""

import json
import runpy
import shutil
from pathlib import Path

import pytest
import torch

from launcher.job.weights.export import export_weights
from tests.support.attempts import attempt
from tests.support.runs import attempts, metrics
from tests.support.training import notes

STORED = Path(__file__).with_name("session-1")


def test_a_run_that_was_stopped_inside_an_epoch_resumes_to_the_result_that_it_would_have_had(run):
    shutil.copytree(STORED / "run", run)
    result = attempt(run, runpy.run_path(str(STORED / "train.py"))["train"])
    assert result == pytest.approx(json.loads((STORED / "result.json").read_text()), rel=1e-5)
    assert attempts(run) == [(0, 5, "signal"), (5, 9, "completed")]
    assert [line["step"] for line in metrics(run)] == [3, 6, 9] and not notes(run)


def test_its_model_can_be_exported(tmp_path):
    assert export_weights(STORED / "run", tmp_path / "out.pt") == 5
    saved = torch.load(STORED / "run" / "checkpoints" / "step-000000005.pt", weights_only=True)
    torch.testing.assert_close(torch.load(tmp_path / "out.pt", weights_only=True), saved["objects"]["model"])
