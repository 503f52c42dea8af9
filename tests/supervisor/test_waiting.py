"""`--after` and notices, on this machine."""

import signal
import sys

import pytest

import launcher
from launcher import UserError
from launcher.actions import launching
from launcher.actions.resuming import plan_eval, plan_resume
from launcher.actions.running import plan_run
from launcher.config.layers import Flags
from launcher.runs.directory import Run
from launcher.runs.waits import end_wait, read_wait
from launcher.slurm.waiting import look
from tests.support.runs import LINE, last_checkpoint, make_run, metrics
from tests.support.scripts import PUPPET, ending, reasons, start_run
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

TELL = 'notify.command=echo "$LAUNCHER_NOTICE_STATE|$LAUNCHER_NOTICE_TEXT" >> "$LAUNCHER_NOTICE_RUN.told"'


def told(run):
    path = run.with_suffix(".told")
    return path.read_text().splitlines() if path.exists() else []


def await_detail(run, text):
    wait_until(lambda: Run(run).exists() and text in str(launcher.status(run)["detail"]), text)
    assert launcher.status(run)["state"] == "pending"


def test_it_waits_through_a_restart_and_a_resume_and_one_notice_comes(tmp_path, orders):
    first, second = tmp_path / "first", tmp_path / "second"
    orders.give("step-2", "die")
    orders.give("step-6", "await_signal")
    leading = start_run(first, TELL, "--", sys.executable, PUPPET, "speak")
    orders.arrival("step-6")
    waiting = start_run(second, "--after", first, "--", "cp", first / "puppet.ckpt", "seen")
    await_detail(second, "waiting for first to complete")
    launcher.cancel(first)
    await_detail(second, "waiting for first, which is cancelled")
    assert ending(leading)[0] == 75 and not told(first)
    with pytest.raises(UserError, match="has been cancelled for 24 hours"), pytest.MonkeyPatch.context() as patch:
        patch.setattr("time.time", lambda: 1e10)
        look(read_wait(Run(second)), since=0)

    launcher.resume(first)
    assert ending(waiting)[0] == 0 and (tmp_path / "seen").read_text() == "12"
    assert reasons(first) == ["killed", "cancelled", "completed"] and told(first) == ["completed|first has completed."]


def test_it_says_so_when_the_other_fails_and_waits_again_when_resumed(tmp_path, orders, monkeypatch):
    first, second = tmp_path / "first", tmp_path / "second"
    orders.give("step-1", "hold")
    orders.give("step-2", "raise", once=False, text="bad $(touch hit) `luck`")
    leading = start_run(first, TELL, "--", sys.executable, PUPPET, "speak")
    orders.arrival("step-1")
    waiting = start_run(second, "--after", first, TELL, "--", "true")
    await_detail(second, "waiting for first")
    orders.release("step-1")
    code, output = ending(waiting)
    assert code == 1 and f"--after: {first} has failed (bad $(touch hit) `luck`)" in output
    assert ending(leading)[0] == 1 and told(first) == ["failed|first has failed: bad $(touch hit) `luck`"]
    assert told(second)[0].startswith("failed|second has failed: --after") and not (tmp_path / "hit").exists()

    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match="first has failed"):
        plan_resume(second, (), Flags())
    with pytest.raises(UserError, match="first has failed"):
        plan_run(["true"], (), Flags(local=True), None, after=first)
    orders.clear()
    launcher.resume(first)
    assert launcher.status(launcher.resume(second, ["notify.command=exit 3"]))["state"] == "completed"
    assert "exited with code 3" in (second / "logs" / "notify.log").read_text()


def test_a_waiting_run_can_be_cancelled_or_interrupted(tmp_path):
    first = make_run(tmp_path / "first")
    commands = {name: start_run(tmp_path / name, "--after", first, "--", "true") for name in ("one", "other")}
    for name in commands:
        await_detail(tmp_path / name, "waiting for first, which has stopped")
        wait_until(Run(tmp_path / name).heartbeat.exists, "the wait")  # an earlier Ctrl-C undoes the submission
    launcher.cancel(tmp_path / "one")
    commands["other"].send_signal(signal.SIGINT)
    assert [ending(command)[0] for command in commands.values()] == [75, 130]
    assert [launcher.status(tmp_path / name)["state"] for name in commands] == ["cancelled", "stopped"]


def test_an_evaluation_takes_the_checkpoint_and_params_that_the_run_ends_with(run, tmp_path):
    make_run(run, {"params": {"samples": 12, "report": True}, "notify.command": "true"}, LINE)
    Run(run).code().mkdir()
    plan = plan_eval(run, ["params.samples=4"], Flags(), tmp_path / "eval", False, after=run)
    launching.create(plan)
    config = run / "config.json"
    config.write_text(config.read_text().replace('"report": true', '"report": false'))
    launcher.Trainer(run)()

    evaluation = plan.runs[0].run
    end_wait(evaluation, read_wait(evaluation), 1)
    assert evaluation.config().params == {"samples": 4, "report": False} and not evaluation.config().notify.command
    results = launcher.Trainer(evaluation.path)()
    assert metrics(evaluation.path)[0]["step"] == 8
    assert results["val/same/loss"] == pytest.approx(1.5 * last_checkpoint(run)["model"]["weight"].item())
