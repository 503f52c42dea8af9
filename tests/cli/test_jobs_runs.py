"""`rerun`, failures, secrets and `clean` for a Job."""

import json

import pytest
import torch

import launcher
from launcher.actions import launching
from launcher.actions.cleaning import clean, plan_cleaning
from launcher.actions.running import plan_run
from launcher.config.layers import Flags
from launcher.runs.directory import Run
from tests.support.runs import last_checkpoint

pytestmark = pytest.mark.slow

TOKEN = "made-up-token-123"
JOB = f"""
import os, torch
from launcher import Job, Output

class Mine(Job):
    class Params(Job.Params):
        hub_token: str

    def __init__(self, params):
        super().__init__(params)
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def train_data(self):
        return range(64)

    def forward(self, batch):
        assert self.params.hub_token == {TOKEN[::-1]!r}[::-1]
        if "BREAK" in os.environ:
            raise ValueError("refused " + self.params.hub_token)
        return Output(dict(fit=(self.weight - 1) ** 2))
"""


@pytest.mark.long
def test_a_job_with_a_token_fails_aloud_resumes_is_rerun_and_is_cleaned(run, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (job := tmp_path / "job.py").write_text(JOB)
    config = {"job": "job.py:Mine", "params": {"hub_token": TOKEN}, "train": {"steps": 3, "batch_size": 1}}
    with pytest.raises(launcher.UserError, match=r"params\.hub_token: this seems to hold a key"):
        launcher.submit(config, ["loggers=wandb"], local=True)
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match=r"has failed: ValueError: refused \[hidden"):
        patch.setenv("BREAK", "1")
        launcher.submit(config, ["checkpoint.every_steps=1", "recovery.max_failures=1"], local=True, run_dir=run)
    launcher.resume(run)
    shown = json.dumps(launcher.status(run)) + (tmp_path / cli("report", run).stdout.strip()).read_text()
    assert TOKEN not in shown and "[hidden]" in shown and run.stat().st_mode & 0o077 == 0

    job.write_text("raise SystemExit('edited')")
    cli("rerun", run, "checkpoint.keep=1", "--run-dir", again := tmp_path / "again")
    assert launcher.status(again)["attempts"][0]["start_step"] == 0 and Run(again).checkpoint_steps() == [3]
    assert torch.equal(*(last_checkpoint(each)["model"]["weight"] for each in (run, again)))

    words = ["true", f"--init={run.name}/checkpoints/step-00000000{{n}}.pt"]
    launching.create(plan_run(words, [], Flags(local=True), tmp_path / "far" / "away", ["n=1"]))
    assert clean(*plan_cleaning([Run(run)])) and Run(run).checkpoint_steps() == [1, 3]
