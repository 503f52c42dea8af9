"""Ordinary use of the test cluster."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import launcher
from tests.support.cluster import cluster_with
from tests.support.runs import TOY, assert_same_bits, attempts, make_run, metrics, wait_for_state
from tests.support.scripts import PUPPET, log_of, submit_puppet
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slurm

ROOT = Path(__file__).parents[2]


@pytest.mark.long
@pytest.mark.timeout(900)
def test_the_headline_command_trains_on_16_ranks(cluster, cli, tmp_path):
    done = cli("submit", "--nodes", 2, "--gpus", 8, "train.steps=4")
    assert "occupancy_flow/demo" in done.stderr and "16 GPUs in total" in done.stdout
    [run] = (tmp_path / "runs").iterdir()
    wait_until(lambda: launcher.status(run)["state"] not in ("pending", "running"), "the run", seconds=800, pause=2)
    assert attempts(run) == [(0, 4, "completed")]
    assert "Rank 15 of 16 on n2" in cli("logs", run.name, "--rank", 15).stdout
    assert any(key.endswith("vehicles_observed_auc") for key in metrics(run)[-1])


def test_a_job_outside_the_checkout_keeps_its_code_through_a_requeue(cluster, cli, tmp_path):
    """The folder's name is as awkward as SLURM allows."""
    home = tmp_path / "caf\u00e9 'it's' \"$(touch oops)\" `x` #1"
    home.mkdir()
    (home / "my_job.py").write_text((ROOT / "jobs" / "digits.py").read_text().replace("class Digits", "class Mine"))
    (home / "my.yaml").write_text(
        "job: my_job.py:Mine\ntrain: {steps: 100000}\noptimizers: {default: {schedule: {name: constant}}}"
    )
    run = home / "the 'run' $HOME"
    cli("submit", "my.yaml", "--run-dir", run.name, cwd=home)
    (home / "my_job.py").write_text("raise SystemExit('edited after submission')")
    wait_until(lambda: launcher.status(run)["step"] > 0, "a step", pause=0.5)
    cluster("scontrol", "requeue", launcher.status(run)["job_id"])
    wait_until(lambda: any(end > start > 0 for start, end, _ in attempts(run)), "more steps", pause=0.5)
    launcher.cancel(run)
    wait_for_state(run, "cancelled")
    first, second = attempts(run)
    assert first[1:] == (second[0], "requeued")
    assert not list(tmp_path.rglob("oops"))


@pytest.mark.newer_slurm
def test_a_sweep_is_one_array_whose_elements_requeue_and_resume_alone(cluster, cli, orders, tmp_path):
    sweep = tmp_path / "sweep"
    orders.give("step-5", "await_signal")
    settings = ("--sweep", "seed=0,1", "slurm.max_parallel=1", "slurm.sbatch.signal=null")
    cli("run", "--run-dir", sweep, *settings, "--", sys.executable, PUPPET, "speak", "{seed}")
    orders.arrival("step-5")
    first, second = json.loads(cli("status", sweep, "--json").stdout)
    array = first["job_id"].partition("_")[0]
    assert (first["job_id"], second["job_id"]) == (f"{array}_0", f"{array}_1")
    assert second["state"] == "pending" and "slurm.max_parallel" in second["detail"]
    assert "--signal" not in (sweep / "slurm" / f"{array}_submission.sh").read_text()

    orders.give("step-2", "await_signal")
    cluster("scancel", "--signal=USR2", first["job_id"])
    orders.arrival("step-2")
    runs = [Path(each["run"]) for each in (first, second)]
    cluster("scancel", second["job_id"])
    wait_for_state(runs[0], "completed")
    assert attempts(runs[0]) == [(0, 6, "time_limit"), (6, 12, "completed")]

    assert "is done" in cli("resume", sweep, "slurm.sbatch.begin=now+1hour").stdout
    assert [each["state"] for each in launcher.status(sweep)] == ["completed", "pending"]
    assert "1 of 2 runs" in cli("cancel", sweep).stdout
    assert [each["state"] for each in launcher.status(sweep)] == ["completed", "cancelled"]
    cli("resume", sweep, "slurm.sbatch.begin=null", "--follow")
    assert attempts(runs[1]) == [(0, 3, "cancelled"), (3, 12, "completed")] and len(attempts(runs[0])) == 2


def test_status_makes_one_scheduler_call_for_many_runs(cluster, tmp_path, monkeypatch):
    sweep = launcher.submit(
        TOY,
        {"slurm.sbatch.hold": True},
        sweep={"train.seed": [1, 2], "train.workers": [0, 1]},
        run_dir=tmp_path / "sweep",
    )
    calls, real = [], subprocess.run
    monkeypatch.setattr(subprocess, "run", lambda words, **options: calls.append(words[0]) or real(words, **options))
    subprocess.check_call(["sdiag", "--reset"], stdout=subprocess.DEVNULL)
    found = launcher.status(sweep)
    assert calls == ["squeue"]
    assert re.findall(r"REQUEST_JOB_\w*INFO\w*", cluster("sdiag")) == ["REQUEST_JOB_USER_INFO"]  # not the whole queue
    assert [(each["state"], each["detail"]) for each in found] == [("pending", "JobHeldUser")] * 4
    assert len({each["job_id"].partition("_")[0] for each in found}) == 2  # the workers need other CPUs


@pytest.mark.parametrize(
    ("form", "asked"),
    [
        ("gpus-per-node", "--gpus-per-node=standin:2"),
        ("gres", "--gres=gpu:standin:2"),
        ("gpus-per-task", "--gpus-per-task=standin:1"),
    ],
)
def test_each_way_to_ask_for_gpus_gives_every_rank_its_own(cluster, run, tmp_path, form, asked):
    """The container command stands in for the rank, and notes which GPU the trainer would take."""
    probe = tmp_path / "probe.py"
    probe.write_text(
        "import os\nfrom launcher.core.placement import find_placement\n"
        "visible = os.environ['CUDA_VISIBLE_DEVICES'].split(',')\n"
        "print('takes', visible[find_placement().gpu_index(len(visible))], os.environ['SITE'], os.environ['TEXT'])\n"
        f"import runpy; runpy.run_path({str(PUPPET)!r})"
    )
    profile = {"gpu_request": form, "gpu_type": "standin", "setup": ["export SITE=set-up"], "env": {"TEXT": "$(a) 'b'"}}
    profile |= {"mem": "1.5G", "srun": {"label": True}}
    (tmp_path / "site.yaml").write_text(json.dumps({"slurm": profile}))
    python = f"slurm.python={json.dumps(shlex.join([sys.executable, str(probe)]))}"
    submit_puppet(run, python, cluster=tmp_path / "site.yaml", gpus=2)
    job = wait_for_state(run, "completed")["job_id"]
    assert f"#SBATCH {asked}\n" in (run / "slurm" / f"{job}_submission.sh").read_text()
    assert [log_of(run, n).splitlines()[0] for n in (0, 1)] == [f"{n}: takes {n} set-up $(a) 'b'" for n in (0, 1)]


def test_gpus_that_cannot_be_used_are_an_error(cluster, run):
    launcher.submit(
        TOY,
        {"train.device": "auto", "slurm.python": f"env CUDA_VISIBLE_DEVICES= {sys.executable}"},
        gpus=1,
        run_dir=run,
    )
    assert "set train.device=cpu" in wait_for_state(run, "failed")["attempts"][0]["failure"]["message"]


def test_a_refusal_gives_slurms_words_and_leaves_nothing(cluster, cli, tmp_path, monkeypatch):
    done = cli("run", "--partition", "nope", "--", "true", check=False)
    assert done.returncode == 2 and done.stderr.count("invalid partition specified: nope") == 1
    assert not (tmp_path / "runs").exists()

    run = make_run(tmp_path / "run")
    assert cli("resume", run, "--partition", "nope", check=False).returncode == 2
    assert launcher.status(run)["detail"] == "never started"

    down = tmp_path / "down.conf"  # the same cluster, with nothing at the controller's port
    lines = Path(os.environ["SLURM_CONF"]).read_text().splitlines()
    down.write_text(
        "\n".join(
            ["SlurmctldPort=1", "MessageTimeout=1", *(line for line in lines if not line.startswith("SlurmctldPort"))]
        )
    )
    monkeypatch.setenv("SLURM_CONF", str(down))
    done = cli("run", "--", "true", check=False)
    assert done.returncode == 2 and "Unable to contact slurm controller" in done.stderr
    assert not (tmp_path / "runs").exists()


def test_status_after_the_controller_has_forgotten_the_jobs(tmp_path, cli):
    with cluster_with("MinJobAge=2") as cluster:
        runs = [tmp_path / name for name in ("done", "broken", "held")]
        submit_puppet(runs[0])
        submit_puppet(runs[1], "slurm.setup=[echo no such module; exit 3]")
        submit_puppet(runs[2], "slurm.sbatch.hold=true")
        cluster("scancel", launcher.status(runs[2])["job_id"])
        wait_until(lambda: not cluster("squeue", "--noheader", "--states=all"), "the controller to forget", pause=1)
        assert [launcher.status(run)["state"] for run in runs] == ["completed", "failed", "cancelled"]
        assert "no such module" in cli("logs", runs[1]).stdout


@pytest.mark.long
def test_submitting_and_evaluating_from_inside_another_job(cluster, run, tmp_path, undisturbed):
    launch = shlex.join([sys.executable, "-m", "launcher"])
    script = f"{launch} submit {TOY} --nodes 2 slurm.mem=1G --run-dir {run} --follow && {launch} eval {run} --nodes 1"
    outer = ("srun", "--mem-per-cpu=100", "--cpus-per-task=3", "--gpus-per-node=1", "env", "SBATCH_TIMELIMIT=7")
    output = cluster(*outer, "bash", "-c", script)
    assert cluster.job(launcher.status(run)["job_id"], "TimeLimit") == "04:00:00"
    assert_same_bits(run, undisturbed(2))
    [results] = run.glob("evals/*/results.json")
    assert json.loads(results.read_text()) == pytest.approx(json.loads((run / "results.json").read_text()))
    assert "val/points/loss" in output


def test_the_plain_sbatch_example_survives_a_warning(cluster, run, orders, undisturbed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    orders.give("step-5", "await_signal")
    make_run(run, {"train.device": "cpu"})
    script = shutil.copy(ROOT / "slurm" / "worker.sbatch", tmp_path)
    job = cluster("sbatch", "--parsable", "--ntasks-per-node=1", script, run)
    orders.arrival("step-5")
    cluster("scancel", "--signal=USR2", job)
    wait_for_state(run, "completed")
    assert attempts(run) == [(0, 6, "time_limit"), (6, 12, "completed")]
    assert_same_bits(run, undisturbed(2))


@pytest.mark.newer_slurm
def test_doctor_explains_the_site_and_tests_an_all_reduce(cluster, cli, tmp_path):
    output = cli("doctor", "--nodes", 2, "--gpus", 1).stdout
    lines = {line.split("  ")[0]: line for line in output.splitlines()}
    assert "10 s to save" in lines["partition main"] and "30 s to save" in lines["partition grace"]
    assert "CANCEL" in lines["partition cancel"] and "not preempted" in lines["partition urgent"]
    assert "2 ranks on n1, n2 agreed" in output
