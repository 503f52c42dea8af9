"""Standbys as a second step of the job."""

import os
import signal
import sys

import pytest

from tests.support.runs import processes_of, wait_for_state
from tests.support.scripts import log_of, reasons, write_files
from tests.support.standbys import SCRIPT, await_standbys, install_libraries, standbys_of, start_of
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.slurm, pytest.mark.newer_slurm]


def test_they_get_the_ranks_places_and_give_way_to_a_job_that_needs_its_memory(
    cluster, run, cli, tmp_path, monkeypatch
):
    monkeypatch.setenv("PYTHONPATH", str(install_libraries(tmp_path / "venv")), prepend=":")
    write_files(tmp_path, {"train.py": SCRIPT})
    settings = ("--nodes", 2, "--gpus", 1, "slurm.sbatch.mem=2000M", "recovery.standby=true")
    cli("run", "--run-dir", run, *settings, "--", sys.executable, "train.py")
    live, waiting = start_of(tmp_path, 1, rank=1), await_standbys(run, 2)
    os.kill(live["pid"], signal.SIGKILL)
    after = start_of(tmp_path, 2, rank=1)
    assert after["pid"] in [each.pid for each in waiting]
    for name in ("SLURMD_NODENAME", "SLURM_PROCID", "CUDA_VISIBLE_DEVICES", "SLURM_CPUS_ON_NODE", "adjustment"):
        assert after[name] == live[name]
    await_standbys(run, 2)
    (tmp_path / "grow").write_text("1450")
    wait_until(lambda: not standbys_of(run), "the standbys to leave")
    (tmp_path / "end").touch()
    wait_for_state(run, "completed")
    assert reasons(run) == ["killed", "completed"] and "error" not in log_of(run, 1)
    wait_until(lambda: not processes_of(run), "all processes to end")
