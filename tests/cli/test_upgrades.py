"""A submission carries its own copy of launcher."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import launcher
from tests.support.runs import wait_for_state
from tests.support.scripts import log_of, reasons, write_files

BREAK = "for path in pathlib.Path({!r}).rglob('*.py'): path.write_text('raise SystemExit(\"upgraded\")')"


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """A launcher for the test to upgrade."""
    folder = tmp_path / "installed"
    shutil.copytree(Path(launcher.__file__).parent, folder / "launcher")
    monkeypatch.setenv("PYTHONPATH", str(folder))
    (tmp_path / "project").mkdir()
    return folder


def test_an_upgrade_reaches_no_restart_and_no_import_of_a_local_run(installed, run, cli, tmp_path):
    script = f"import os, pathlib, sys\nif os.environ['LAUNCHER_ATTEMPT'] == '1':\n    {BREAK.format(str(installed))}\n"
    script += "    sys.exit(1)\nimport launcher.errors\nprint(os.path.exists(launcher.errors.__cached__))"
    write_files(tmp_path / "project", {"train.py": script})
    words = ("--", sys.executable, "-B", "train.py")
    cli("run", "--local", "--run-dir", run, *words, cwd=tmp_path / "project", check=False)
    assert reasons(run) == ["crashed", "completed"] and log_of(run).endswith("True\n")
    assert not list(run.rglob(".lib-*"))


@pytest.mark.slurm
def test_a_queued_sweep_shares_one_copy_that_outlives_an_upgrade_and_a_replaced_path(installed, run, cli, cluster):
    settings = ("slurm.sbatch.hold=true", f"slurm.env.PYTHONPATH={installed}", "--sweep", "n=1,2")
    words = ("--", sys.executable, "-c", "import launcher; print(launcher.__file__)", "{n}")
    cli("run", "--run-dir", run, *settings, *words, cwd=run.with_name("project"))
    subprocess.run([sys.executable, "-c", f"import pathlib\n{BREAK.format(str(installed))}"], check=True)
    members = sorted(run.glob("[01]-*"))
    cluster("scontrol", "release", launcher.status(members[0])["job_id"].partition("_")[0])
    [copy] = run.rglob(".lib-*")
    for member in members:
        wait_for_state(member, "completed")
        assert f"{copy}{os.sep}launcher" in log_of(member)
