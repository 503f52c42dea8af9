"""Checkpoints in parts must open in every later launcher. Never remake these examples; add new ones."""

import json
import shutil
from pathlib import Path

import pytest

import launcher
from tests.support.runs import attempts
from tests.support.training import notes

STORED = Path(__file__).with_name("checkpoint-format-2")


@pytest.mark.parametrize("kind", ["sharded", "base"])
def test_a_stopped_run_goes_on_to_the_result_that_it_would_have_had(run, kind):
    shutil.copytree(STORED / kind, run)
    results = launcher.Trainer(run)()
    assert results == pytest.approx(json.loads((STORED / f"{kind}.json").read_text()), rel=1e-5)
    assert [(start, end) for start, end, _ in attempts(run)] == [(0, 3), (3, 6)]
    assert "has changed" not in notes(run)
