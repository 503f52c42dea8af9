"""Loggers beside real runs."""

import json
import shutil
import sys
from pathlib import Path

import pytest

import launcher
from launcher.actions import launching
from launcher.actions.running import plan_run
from launcher.config.layers import Flags
from launcher.runs.directory import Run
from tests.session.loops import in_steps
from tests.support.attempts import STOPPED, attempt, new_run
from tests.support.loggers import calls, files_with, offline_wandb_records, offline_wandb_rows
from tests.support.runs import metrics, train_with_stops, wait_for_state
from tests.support.scripts import PUPPET, ending, reasons, start_run
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

LOGGERS = Path(__file__).parents[1] / "support" / "loggers.py"
KEY = "0123456789abcdef0123456789abcdef01234567"
CURVES = (sys.executable, str(PUPPET), "speak", "curves")


def diary_at(path, source=LOGGERS):
    return {"name": f"{source}:Diary", "path": str(path)}


def steps_in(diary):
    return [step for step, _ in calls(diary, "scalars")]


def test_a_job_and_a_session_are_followed_through_their_stops(tmp_path):
    job = train_with_stops(tmp_path / "job", [5], {"loggers": [diary_at(tmp_path / "of-job")]})
    script = new_run(tmp_path / "script", loggers=[diary_at(tmp_path / "of-script")], log={"every_steps": 2})
    assert attempt(script, in_steps, stop_at=5) == STOPPED
    attempt(script, in_steps)
    for run, diary in [(job, tmp_path / "of-job"), (script, tmp_path / "of-script")]:
        given = {}
        for step, values in calls(diary, "scalars"):
            assert not values.keys() & given.setdefault(step, {"step": step}).keys()
            given[step] |= values
        assert list(given.values()) == metrics(run)
        assert calls(diary, "close") == [["stopped"], ["completed"]]
    assert calls(tmp_path / "of-job", "picture")[-1][:2] == [12, "val/points/errors"]
    assert calls(tmp_path / "of-job", "start")[0][1]["optimizers.body.lr"] == 0.01


def test_steps_that_are_done_again_after_a_crash_are_not_shown_again(run, orders, tmp_path):
    diary, own = tmp_path / "diary", shutil.copy(LOGGERS, tmp_path / "own.py")
    orders.give("step-6", "hold")
    command = start_run(run, f"loggers={json.dumps([diary_at(diary, 'own.py')])}", "--", *CURVES)
    orders.arrival("step-6")
    own.unlink()  # the run has its copy
    orders.give("step-7", "die")
    wait_until(lambda: steps_in(diary) == [1, 2, 3, 4, 5, 6], "the steps so far")
    orders.release("step-6")
    assert ending(command)[0] == 0 and reasons(run) == ["killed", "completed"]
    assert steps_in(diary) == list(range(1, 13)) and len(calls(diary, "start")) == 1


def test_a_logger_that_hangs_or_is_down_holds_nothing_up_and_can_catch_up(run, cli, tmp_path, monkeypatch):
    monkeypatch.setenv("TRACKER_TOKEN", KEY)
    monkeypatch.setattr("launcher.supervisor.supervisor.LAST_SECONDS", 0)
    monkeypatch.chdir(tmp_path)
    diary = tmp_path / "diary"
    diary.with_suffix(".slow").touch()
    launching.run_here(plan_run(CURVES, [f"loggers={json.dumps([diary_at(diary)])}"], Flags(local=True), run))
    status = launcher.status(run)
    assert (status["state"], status["logger_errors"]) == ("completed", {"Diary": "it was too slow, and was ended"})

    diary.with_suffix(".slow").rename(diary.with_suffix(".down"))
    done = cli("sync", run, check=False)
    assert done.returncode == 1 and "Diary is behind: ConnectionError" in done.stdout
    assert "refused [hidden]" in (run / "logs" / "logger-Diary.log").read_text() and not files_with(KEY, run)
    diary.with_suffix(".down").unlink()
    assert "Diary is up to date" in cli("sync", run).stdout
    assert steps_in(diary) == list(range(1, 13)) and not launcher.status(run)["logger_errors"]


@pytest.mark.slurm
@pytest.mark.long
def test_wandb_and_mlflow_have_one_run_through_a_requeue(cluster, run, orders, cli, tmp_path, monkeypatch):
    for name in ("WANDB_API_KEY", "MLFLOW_TRACKING_TOKEN"):
        monkeypatch.setenv(name, KEY)
    orders.give("step-5", "await_signal")
    cli("run", "--run-dir", run, "loggers=[wandb, {name: mlflow, tracking_uri: store}]", "--", *CURVES)
    orders.arrival("step-5")
    deliveries = [Run(run).loggers / name / "delivery.json" for name in ("wandb", "mlflow")]
    wait_until(lambda: all(each.exists() and '"step": 5' in each.read_text() for each in deliveries), "the loggers")
    cluster("scontrol", "requeue", launcher.status(run)["job_id"])
    wait_for_state(run, "completed")
    wait_until(lambda: not cluster("squeue", "--noheader"), "the job's end")

    assert reasons(run) == ["requeued", "completed"] and not launcher.status(run)["logger_errors"]
    assert [(row["_step"], row["loss"]) for row in offline_wandb_rows(run)] == [(n, 1 / n) for n in range(1, 13)]
    starts = [record.run for record in offline_wandb_records(run) if record.HasField("run")]
    assert any(record.HasField("preempting") for record in offline_wandb_records(run))
    assert {each.run_id for each in starts} == {Run(run).identity()}
    [losses] = (tmp_path / "store").glob("*/*/metrics/loss")
    assert [int(line.split()[2]) for line in losses.read_text().splitlines()] == list(range(1, 13))
    assert not files_with(KEY, run)
