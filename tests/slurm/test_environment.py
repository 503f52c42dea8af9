"""What was submitted is what runs, or `status` says so."""

import json
import shlex
import site
import subprocess
import sys
import venv

import psutil
import pytest

import launcher
from launcher.runs.protocol import SETUP_FAILED
from launcher.slurm.setup_lines import watched
from tests.support.runs import LINE, attempts, wait_for_state
from tests.support.scripts import PUPPET, log_of, submit_puppet, write_files


@pytest.mark.parametrize(
    ("lines", "failed"),
    [
        (["true", "source no-such-env/bin/activate", "touch oops"], ["source no-such-env/bin/activate"]),
        (["for _ in 1 2; do", "false", "done", "touch oops"], ["false"]),
        (["cd nowhere && source activate", "touch oops"], ["cd nowhere && source activate"]),
        (["true\nfalse '$(touch oops)'\ntrue"], ["false '$(touch oops)'"]),
        (["if false && true; then", "false", "fi", "false || true", "[ -f absent ] && source absent"], []),
        (["echo 'false; true' > noisy.sh", "source noisy.sh", "true && true # remark", "true && \\", "true"], []),
    ],
)
def test_which_setup_lines_count_as_failed(tmp_path, lines, failed):
    (tmp_path / "job.sh").write_text("\n".join([*watched(lines), f"printenv {SETUP_FAILED}"]))
    output = subprocess.run(["bash", "job.sh"], cwd=tmp_path, capture_output=True, text=True).stdout
    assert output.strip().splitlines() == failed and not (tmp_path / "oops").exists()


@pytest.mark.slurm
def test_nothing_runs_after_a_setup_line_that_fails(cluster, run, cli, tmp_path):
    submit_puppet(run, f"slurm.setup=[module load no-such-thing, 'touch {tmp_path}/oops']")
    wait_for_state(run, "failed")
    assert "slurm.setup failed at `module load no-such-thing`" in cli("status", run).stdout
    assert not log_of(run) and not (tmp_path / "oops").exists()


@pytest.mark.slurm
def test_an_environment_that_setup_activates_is_used_if_it_can_be(cluster, tmp_path):
    (tmp_path / "job.py").write_text(
        f"import sys\nprint('runs in', sys.prefix)\nsys.path.append({str(LINE.parent)!r})\nfrom extras import Line"
    )
    for name in ("full", "bare"):
        venv.create(tmp_path / name, symlinks=True)
    write_files(next(tmp_path.glob("full/lib/*/site-packages")), {"base.pth": "\n".join(site.getsitepackages())})
    setups = [[f"source {tmp_path / name}/bin/activate"] for name in ("full", "bare")]
    sweep = launcher.submit(
        LINE, {"job": f"{tmp_path}/job.py:Line"}, sweep={"slurm.setup": setups}, run_dir=tmp_path / "s"
    )
    full, bare = sorted(sweep.glob("[01]-*"))
    assert "from slurm.setup" in wait_for_state(full, "completed")["attempts"][0]["notes"][0]
    assert f"slurm.python={sys.executable}" in wait_for_state(bare, "failed")["attempts"][0]["failure"]["message"]
    assert f"runs in {tmp_path}/full\n" in log_of(full) and not log_of(bare)


@pytest.mark.slurm
def test_a_python_wrapper_that_does_not_exec_loses_no_save(cluster, run, orders):
    wrapper = shlex.join([sys.executable, "-c", "import subprocess, sys; subprocess.run(sys.argv[1:])"])
    python = f"{wrapper} {shlex.join([sys.executable, str(PUPPET)])}"
    orders.give("step-5", "await_signal")
    job = submit_puppet(run, f"slurm.python={json.dumps(python)}")
    rank = orders.arrival("step-5")
    # Most sites signal only the task, which is the keeper.
    psutil.Process(int(psutil.Process(rank).environ()["LAUNCHER_KEEPER"])).terminate()
    wait_for_state(run, "completed")
    assert attempts(run) == [(0, 6, "signal"), (6, 12, "completed")] and cluster.job(job, "Restarts") == "0"
