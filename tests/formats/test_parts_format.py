"""Checkpoints in parts must open in every later launcher. Never remake these examples; add new ones."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import launcher
from launcher.job.weights.frozen import outline_of
from tests.support.runs import attempts

STORED = Path(__file__).with_name("checkpoint-format-2")


@pytest.mark.parametrize("kind", ["sharded", "base"])
def test_a_stopped_run_goes_on_to_the_result_that_it_would_have_had(run, kind):
    shutil.copytree(STORED / kind, run)
    results = launcher.Trainer(run)()
    assert results == pytest.approx(json.loads((STORED / f"{kind}.json").read_text()), rel=1e-5)
    assert [(start, end) for start, end, _ in attempts(run)] == [(0, 3), (3, 6)]


def test_a_base_is_still_known_by_the_digest_in_its_name():
    [part] = (STORED / "base" / "checkpoints" / "parts").iterdir()
    assert part.name == f"base-{outline_of(torch.load(part, weights_only=True))}.pt"
