"""A Job, a Session and both callbacks are pruned without losing a step."""

from dataclasses import replace

import pytest

import launcher
from launcher.config.schema import Prune
from launcher.runs.files import write_json
from launcher.runs.rungs import Rungs
from tests.contract.trials import EVERY_WAY, JOB, LENGTH, Trial

pytestmark = [pytest.mark.slow, pytest.mark.long]

SAVE = "checkpoint.every_steps=7"  # the lines of quick steps are written together, and at the latest with a save
AWAIT_NOTICE = """

def await_notice():
    while not any("signalled" in each.read_text() for each in Path(os.environ["LAUNCHER_RUN"]).rglob("*.rank-*.jsonl")):
        time.sleep(0.05)


HAPPENINGS["await-notice"] = await_notice
"""


def member_of_a_sweep(program, folder):
    trial = Trial(replace(program, ranks=1), folder)
    trial.run = folder / "1-run"
    write_json(folder / "sweep.json", {"format": 1, "runs": [trial.run.name]})
    with (trial.project / "common.py").open("a") as file:
        file.write(AWAIT_NOTICE)
    return trial


@pytest.mark.parametrize("program", EVERY_WAY, ids=str)
def test_a_run_that_is_behind_saves_and_goes_on_from_there_when_taken_up(program, tmp_path):
    trial, key = member_of_a_sweep(program, tmp_path), program.validation_loss
    Rungs(tmp_path, Prune(key=key), member=0).place(0, 0.0)
    trial.start(f"prune.key={key}", SAVE, faults="await-notice:0:forward:8")
    status = launcher.status(trial.run)
    assert (status["state"], status["pruned_step"]) == ("pruned", 5)
    trial.resume()
    assert trial.computed() == list(range(1, LENGTH + 1))


def test_a_key_that_is_never_logged_fails_the_run_and_a_resume_mends_it(tmp_path):
    trial = member_of_a_sweep(JOB, tmp_path)
    settings = ("prune.key=val/loss", "prune.first_step=2", "log.every_steps=1", SAVE)
    output = trial.start(*settings, faults="await-notice:0:forward:8", code=1)
    assert "not logged 'val/loss' by step 6" in output and JOB.validation_loss in output
    trial.resume(f"prune.key={JOB.validation_loss}")
    assert trial.computed() == list(range(1, LENGTH + 1))
