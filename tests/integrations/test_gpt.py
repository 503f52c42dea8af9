"""A GPT's loop that keeps its state in plain variables, beside the same script under plain Python."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import launcher
from tests.integrations.conftest import has_been_signalled
from tests.integrations.test_examples import TORCHRUN
from tests.support.runs import attempts, wait_for_state
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.long]


@pytest.fixture
def script(tmp_path):
    return shutil.copy(Path(__file__).parents[1] / "verify" / "programs" / "gpt.py", tmp_path)


def test_it_passes_verify(cli, script):
    assert "The same, bit for bit" in cli("verify", "--local", "--steps", 16, "--", sys.executable, script).stdout


@pytest.mark.slurm
def test_it_ends_with_the_same_bits_through_preemptions(cluster, run, cli, tmp_path, script, pauses):
    words = script, "--iters", "48", "--out"
    cli("run", "--nodes", 2, "--partition", "grace", "--run-dir", run, "--", sys.executable, *words, "out")
    for attempt, update in enumerate((20, 45), 1):
        pauses.arrival(update, lambda: launcher.status(run)["state"] in ("pending", "running"))
        cluster.preempt()
        wait_until(lambda attempt=attempt: has_been_signalled(run, attempt), "SLURM's signal")
        pauses.release(update)
    wait_for_state(run, "completed")
    assert [reason for _, _, reason in attempts(run)] == ["preempted", "preempted", "completed"]
    plain = {name: value for name, value in os.environ.items() if name != "PAUSES"}
    subprocess.run(
        [*TORCHRUN, "--standalone", "--local-addr=127.0.0.1", *words, "plain"], env=plain, cwd=tmp_path, check=True
    )
    for name in ("best.pt", "final.pt"):
        found, expected = (torch.load(tmp_path / folder / name) for folder in ("out", "plain"))
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
