"""A Job runs the code that was submitted, however it imports it."""

import os
import subprocess
import sys

import pytest

import launcher
from tests.support.runs import LINE, metrics, start_cli
from tests.support.scripts import ending, reasons, write_files

pytestmark = pytest.mark.slow

JOB = """
import importlib, multiprocessing, sys
from pathlib import Path
import torch
from launcher import Job, Output

sys.path.insert(0, {outside!r})
import by_path
from jobs.mine import V as own_jobs
from jobs.digits import Digits

manager = multiprocessing.Manager()

class Mine(Job):
    class Params(Job.Params):
        factory: str

    def __init__(self, params):
        super().__init__(params)
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def train_data(self):
        return torch.utils.data.TensorDataset(torch.ones(4))

    def forward(self, batch):
        import late
        from parts.deep.down.here import V
        seen = dict(by_path=by_path.V, own_jobs=own_jobs, late=late.V, later=late.later(), deep=V)
        seen["named"] = importlib.import_module(self.params.factory).V
        seen["data"] = float((Path(__file__).parent / "data" / "one.csv").read_text())
        return Output(dict(fit=self.weight.sum()), metrics=seen)
"""
MODULES = {
    "outside/by_path.py": "V = 1",
    "project/jobs/mine.py": "V = 1",
    "project/parts/deep/down/here.py": "V = 1",
    "src/late/__init__.py": "V = 1\ndef later():\n    from second import V\n    return V",
    "src/second.py": "V = 1",
    "src/in_config.py": "V = 1",
    "src/unrelated.py": "V = 1",
}


def test_edits_reach_no_module_and_what_works_from_the_checkout_works_from_the_copy(tmp_path, run, cli, monkeypatch):
    """The Manager, which the job starts as it is imported, must hang neither `create` nor the run."""
    job = JOB.format(outside=str(tmp_path / "outside"))
    write_files(tmp_path, MODULES | {"project/job.py": job, "project/data/one.csv": "1"})
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}/src:{os.environ['PYTHONPATH']}")  # as `pip install -e` does
    cli("create", LINE, "job=project/job.py:Mine", "params.factory=in_config", "train.steps=1", "--run-dir", run)
    write_files(tmp_path, {name: text.replace("V = 1", "V = 200") for name, text in MODULES.items()})
    cli("resume", run, "--local")
    names = ("by_path", "own_jobs", "late", "later", "deep", "named", "data")
    assert {name: metrics(run)[0][f"train/{name}"] for name in names} == dict.fromkeys(names, 1)
    assert not list(run.rglob("unrelated.py"))


def test_a_users_jobs_folder_and_the_shipped_one_both_import(tmp_path):
    write_files(tmp_path, {"jobs/mine.py": "V = 7"})
    program = "import importlib.util, jobs.mine; print(jobs.mine.V, bool(importlib.util.find_spec('jobs.digits')))"
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True) == "7 True\n"


@pytest.mark.parametrize("how", ["sys.exit", "os._exit"])
def test_a_rank_that_exits_0_is_named(tmp_path, run, how):
    job = f"import os, sys\nsys.path.append({str(LINE.parent)!r})\nfrom extras import Line\nclass Mine(Line):\n"
    job += f"    def before_step(self):\n        if os.environ['LAUNCHER_RANK'] == '1': {how}(0)\n"
    write_files(tmp_path, {"job.py": job})
    flags = ("--local", "--procs", 2, "--run-dir", run, "recovery.max_failures=1")
    assert ending(start_cli("submit", LINE, f"job={tmp_path}/job.py:Mine", *flags))[0] == 1
    failure = launcher.status(run)["attempts"][0]["failure"]
    assert (reasons(run), failure["rank"]) == (["crashed"], 1) and "before the run had ended" in failure["message"]
