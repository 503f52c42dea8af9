"""train.compile, with a forward pass that reads the run's progress."""

import math
from functools import partial

import pytest
import setuptools  # noqa: F401  # the compiler imports it, which fails once another test has loaded distutils
import torch
from torch._dynamo.testing import CompileCounter

from launcher import Output
from tests.support.extras import Line
from tests.support.runs import assert_same_bits
from tests.support.training import train, weights

SETTINGS = {"train.steps": 12}


class Annealed(Line):
    def forward(self, batch):
        progress = self.progress
        scale = min(1, progress.step / 10) + math.cos(progress.step / progress.total_steps) * 0.9**progress.epoch
        return Output({"line": scale * (self.weight * batch[0] - 1).square().mean() / 100})


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    with torch.compiler.config.patch(dynamic_sources=""):
        yield


def test_it_is_compiled_once_for_all_steps(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=(counter := CompileCounter())))
    run = train(tmp_path / "compiled", Annealed, SETTINGS | {"train.compile": True})
    assert counter.frame_count == 1
    torch.testing.assert_close(weights(run), weights(train(tmp_path / "eager", Annealed, SETTINGS)))


@pytest.mark.long
def test_the_real_compiler_does_so_too_and_a_stop_changes_no_bit(tmp_path):
    settings = SETTINGS | {"train.compile": True}
    with torch._dynamo.config.patch(error_on_recompile=True):
        straight = train(tmp_path / "straight", Annealed, settings)
    torch.compiler.reset()
    assert_same_bits(train(tmp_path / "stopped", Annealed, settings, stops=[5]), straight)
