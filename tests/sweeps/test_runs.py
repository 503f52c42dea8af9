"""Pruned and packed sweeps with real processes, here and on real daemons."""

import json
import os
import re
import shutil
import signal
from itertools import pairwise
from pathlib import Path

import psutil
import pytest

import launcher
from launcher.actions import cleaning, launching
from launcher.actions.rerunning import plan_rerun
from launcher.actions.resuming import plan_eval, plan_resume
from launcher.actions.running import plan_run
from launcher.config.layers import Flags
from launcher.runs.directory import Run
from launcher.runs.events import read_events
from launcher.runs.files import write_json
from launcher.runs.finding import find_runs
from launcher.runs.waits import end_wait, read_wait
from launcher.supervisor.shares import Share
from tests.support.runs import LINE, TOY, assert_same_bits, attempts, make_run, metrics, wait_for_state
from tests.support.scripts import ending, log_of, reasons, start_run
from tests.support.waiting import wait_until

PRUNED = ("--prune", "height", "--max", "prune.first_step=1", "recovery.max_failures=1")
CLIMB = ("--", "python", "climb.py", "{run}", "{score}")


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(Path(__file__).with_name("climb.py"), tmp_path)
    return tmp_path / "sweep"


def states(sweep):
    return [each["state"] for each in launcher.status(sweep)]


def steps(run):
    return [line["step"] for line in metrics(run.path)] if run.metrics.exists() else []


def share_of(run):
    return json.loads((run.path / "share.json").read_text())


def test_shares_of_cpus_and_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    seen = [
        [Share(slot, 2, *each).gpu_variables()["CUDA_VISIBLE_DEVICES"] for slot in range(2)]
        for each in ((2, 1), (1, 2))
    ]
    assert seen == [["4,5", "6,7"], ["4", "4"]]
    assert [Share(slot, 2, 0, 1).cpus_among({2, 3, 8, 9, 10}) for slot in range(2)] == [{2, 3}, {8, 9}]
    assert Share(2, 3, 0, 1).cpus_among({0, 1}) == {0, 1}


@pytest.mark.slow
def test_a_run_keeps_its_threads_whatever_is_packed_beside_it_and_hands_them_to_its_rerun(sweep, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)))
    monkeypatch.setattr(os, "sched_setaffinity", lambda pid, cpus: None)
    words = ["sh", "-c", "echo threads $OMP_NUM_THREADS; exit {end}"]
    settings = ["resources.pack=2", "recovery.max_failures=1"]
    launching.run_here(plan_run(words, settings, Flags(local=True), sweep, ["end=0,1"]))
    launching.run_here(plan_resume(sweep, [], Flags()))
    done, failed = find_runs(sweep)
    launching.run_here(plan_rerun(done.path, [], Flags(), again := sweep.with_name("again")))
    assert re.findall(r"threads (\d+)", log_of(failed.path) + log_of(again)) == ["4"] * 5


@pytest.mark.slow
def test_a_script_is_pruned_shown_and_taken_up_again_and_its_best_run_is_passed_on(sweep, cli):
    tuning = start_run(sweep, "--sweep", "score=2,3,1,nan", *PRUNED, *CLIMB, gate := sweep.with_name("gate"))
    wait_until(lambda: (sweep / "sweep.json").exists() and states(sweep) == ["running"] + ["pending"] * 3, "the sweep")
    waiting = start_run(later := sweep.with_name("later"), "--after", sweep, "--", "echo", "{best}")
    wait_until(Run(later / ".launcher").heartbeat.exists, "the wait")
    gate.touch()
    assert [ending(command)[0] for command in (tuning, waiting)] == [0, 0]

    _, best, loser, diverged = find_runs(sweep)
    assert states(sweep) == ["completed", "completed", "pruned", "pruned"]
    assert log_of(later) == f"{best.path}\n" and (loser.path / "saved").read_text() == "1"
    assert [launcher.status(run.path)["detail"] for run in (loser, diverged)] == [
        "at step 1, height 1 had place 3 of 3",
        "at step 1, it had diverged",
    ]
    table = cli("compare", sweep).stdout
    assert "height, highest first" in table and "pruned at step 1" in table
    assert "pruned (at step 1, height 1 had place 3 of 3)" in Path(cli("report", sweep).stdout.strip()).read_text()

    assert cli("--version").stdout == f"launcher {launcher.status(best.path)['version']}\n"
    assert plan_resume(sweep, [], Flags()).runs == []
    (loser.path / "taken-up").touch()
    launcher.resume(loser.path)
    assert reasons(loser.path) == ["pruned", "completed"] and steps(loser) == list(range(1, 10))


@pytest.mark.slow
def test_a_local_pack_outlives_a_failure_and_a_cancel_and_saves_all_on_a_signal(sweep, cli):
    options = ("--sweep", "score=-1,1,1.0,1.00,1.000,1.0000", "--pack", 4, "--gpus", 2, *PRUNED)
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "5,6"}
    command = start_run(sweep, *options, *CLIMB, gate := sweep.with_name("gate"), env=environment)
    wait_until((sweep / "sweep.json").exists, "the sweep")
    runs = find_runs(sweep)
    wait_until(lambda: all(steps(run) == [1, 2] for run in runs[1:5]), "four runs at once")
    assert sorted(share_of(run)["CUDA_VISIBLE_DEVICES"] for run in runs[1:5]) == ["5", "5", "6", "6"]
    cli("cancel", runs[1].path, runs[2].path)
    wait_until(lambda: steps(runs[5]) == [1, 2] and states(sweep).count("cancelled") == 2, "the last run")
    command.send_signal(signal.SIGTERM)
    ending(command)
    assert states(sweep) == ["failed", "cancelled", "cancelled", "stopped", "stopped", "stopped"]

    gate.touch()
    cli("resume", sweep, check=False, env=environment)
    assert states(sweep) == ["failed"] + ["completed"] * 5
    assert all(steps(run) == list(range(1, 10)) for run in runs[1:])


@pytest.mark.slow
@pytest.mark.long
def test_runs_that_wait_for_the_best_job_get_its_settings_and_clean_keeps_what_they_name(sweep):
    settings = {"checkpoint": {"every_steps": 2, "keep": 9}, "optimizers.default.lr": 0.01}
    runs = [Run(make_run(sweep / f"{n}-run", settings | {"train.seed": n}, LINE)) for n in range(2)]
    write_json(sweep / "sweep.json", {"format": 1, "runs": [run.name for run in runs]})
    for run in runs:
        run.code().mkdir()
    config = runs[1].first_config
    config.write_text(config.read_text().replace('"lr": 0.01', '"lr": 0.05'))
    plans = [
        plan_eval("{best}", [], Flags(), "eval", False, after=sweep),
        plan_rerun("{best}", ["train={seed: 0}"], Flags(), "again", after=sweep),
        plan_run(["cat", "{best}/checkpoints/step-000000002.pt"], [], Flags(), "far/away", after=sweep),
    ]
    for plan in plans:
        launching.create(plan)
    for run in runs:
        launcher.Trainer(run.path)()
    assert all(map(cleaning.clean, cleaning.plan_cleaning(runs)))
    assert [run.checkpoint_steps() for run in runs] == [[2, 8], [2, 8]]

    evaluation, again, reader = waiting = [plan.runs[0].run for plan in plans]
    for run in waiting:
        end_wait(run, read_wait(run), 1)
    assert min(runs, key=lambda run: run.last_results()["val/same/loss"]) == runs[1]
    assert launcher.Trainer(evaluation.path)() == runs[1].last_results()
    assert (again.config().optimizers["default"].lr, again.config().train.seed) == (0.05, 0)
    assert reader.config().command.values == {"best": str(runs[1].path)}


@pytest.mark.slurm
@pytest.mark.newer_slurm
def test_a_pack_shares_one_job_and_a_preemption_brings_back_only_the_unfinished(cluster, sweep, cli):
    options = ("--sweep", "score=-1,nan,1,1.0,1.00,1.000", "--partition", "grace", "--run-dir", sweep, *PRUNED)
    words = (*CLIMB, gate := sweep.with_name("gate"))
    refusal = cli("run", *options, "--pack", 6, "slurm.cpus_per_task=30", *words, check=False).stderr
    assert "needs 180 CPUs" in refusal and "lower --pack" in refusal and not sweep.exists()

    cli("run", *options, "--pack", 6, "--gpus", 3, *words)
    broken, diverged, cancelled, *others = runs = find_runs(sweep)
    wait_until(lambda: all(steps(run) == [1, 2] for run in runs[2:]), "all runs at once")
    shares = [share_of(run) for run in runs]
    assert [each.pop("CUDA_VISIBLE_DEVICES") for each in shares] == ["0", "0", "1", "1", "2", "2"]
    assert shares == [{"SLURM_CPUS_PER_TASK": "4", "SLURM_JOB_ID": launcher.status(broken.path)["job_id"]}] * 6
    launcher.cancel(cancelled.path)
    wait_until(lambda: states(sweep) == ["failed", "pruned", "cancelled"] + ["running"] * 3, "three ends")

    cluster.preempt()
    wait_until(lambda: all(reasons(run.path)[0] for run in others), "the saves")
    launcher.cancel(others[0].path)
    gate.touch()
    for run in others[1:]:
        wait_for_state(run.path, "completed")
        assert reasons(run.path) == ["preempted", "completed"] and steps(run) == list(range(1, 10))
    assert [reasons(run.path) for run in (broken, diverged, cancelled)] == [["crashed"] * 2, ["pruned"], ["cancelled"]]
    assert launcher.status(others[0].path)["state"] == "cancelled"


@pytest.mark.slurm
@pytest.mark.long
@pytest.mark.timeout(1200)
def test_27_runs_go_through_two_preemptions_and_a_kill_and_the_winner_has_its_bits(cluster, sweep, orders, cli):
    settings = ["train.steps=54", "validation.every_steps=6", "checkpoint.every_steps=3", "params.pause=0.05"]
    space = ["--sweep", "optimizers.body.lr=loguniform(1e-4,1e-1)", "--sweep", "params.width=randint(8,32)"]
    tuning = ["--samples", 27, "--prune", "val/points/loss", "prune.first_step=6", "--pack", 3, "slurm.max_parallel=1"]
    orders.give("step-3", "hold")
    cli("submit", TOY, *settings, *space, *tuning, "--run-dir", sweep)
    cli("eval", "{best}", "--after", sweep, "--run-dir", evaluation := sweep.with_name("eval"))

    victim = Run(Path(psutil.Process(pid := orders.arrival("step-3")).environ()["LAUNCHER_RUN"]))
    wait_until(victim.checkpoint(3).exists, "its checkpoint")
    os.kill(pid, signal.SIGKILL)
    for point in ("step-4", "step-1"):  # between two regular checkpoints
        orders.give(point, "await_signal")
        run = Path(psutil.Process(orders.arrival(point)).environ()["LAUNCHER_RUN"])
        count = reasons(run).count("preempted")
        cluster.preempt()
        wait_until(lambda run=run, count=count: reasons(run).count("preempted") > count, "the preemption")
    wait_until(lambda: not {"pending", "running"} & set(states(sweep)), "the sweep's end", seconds=900, pause=1)

    assert set(states(sweep)) == {"completed", "pruned"} and states(sweep).count("pruned") >= 14
    assert len({each["job_id"] for each in launcher.status(sweep)}) == 9 and "killed" in reasons(victim.path)
    for run in find_runs(sweep):
        assert all(earlier[1] == later[0] for earlier, later in pairwise(attempts(run.path))), run
        assert steps(run) == sorted(set(steps(run)))
        assert [event.step for event in read_events(run.comparisons)] in ([6], [6, 18])
    winner = Path(json.loads(cli("compare", sweep, "--json").stdout)[0]["run"])
    config = Run(winner).config()
    own = [f"optimizers.body.lr={config.optimizers['body'].lr}", f"params.width={config.params['width']}"]
    cli("submit", TOY, *settings, *own, "--run-dir", alone := sweep.with_name("alone"), "--follow")
    assert_same_bits(winner, alone)
    wait_for_state(evaluation, "completed")
    assert Run(evaluation).last_results() == Run(winner).last_results()
