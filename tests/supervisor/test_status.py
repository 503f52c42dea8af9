"""What `status` makes of a run's records."""

from pathlib import Path

import pytest

from launcher.runs.directory import Run
from launcher.runs.history import Attempt, History, Submission
from launcher.slurm import status as slurm_status
from launcher.supervisor.status import Status


def attempt(start, end, saved, reason, action=None, **fields):
    return Attempt(1, 1, "7", start_step=start, end_step=end, saved_step=saved, reason=reason, action=action, **fields)


def status_of(state, *attempts):
    return Status(Run(Path("run")), History([Submission(1, job_id="7")], list(attempts)), state)


def test_lost_steps_are_those_beyond_where_the_run_went_on():
    found = status_of(
        "running",
        attempt(0, 19, 10, "killed", "restart"),
        Attempt(2, 1, "7", reason="crashed", action="restart"),
        attempt(10, 30, 30, "crashed", "restart"),  # that checkpoint proved damaged
        attempt(20, 45, 40, "preempted"),  # the save was done, but not yet recorded
        attempt(45, 51, 50, "time_limit"),
        attempt(50, 70, 60, None),
    ).as_dict()["attempts"]
    assert [each["lost_steps"] for each in found] == [9, 0, 10, 0, 1, 0]
    notes = [" ".join(each["notes"]) for each in found]
    assert notes[:4] == ["lost 9 steps", "", "lost 10 steps", ""] and notes[5] == ""
    assert notes[4].startswith("lost 1 step: SLURM ended it") and "raise slurm.warning_seconds" in notes[4]


def test_a_script_that_completes_without_a_last_save_has_lost_nothing():
    [found] = status_of("completed", attempt(0, 9, 4, "completed", "finish")).as_dict()["attempts"]
    assert (found["lost_steps"], found["notes"]) == (0, [])


def test_a_command_that_was_killed_while_saving_is_named_though_it_reports_no_steps():
    [found] = status_of("cancelled", attempt(None, None, None, "cancelled", is_command=True)).as_dict()["attempts"]
    assert "may not have saved" in found["notes"][0]


@pytest.mark.parametrize(
    ("seconds", "queued", "advice"),
    [
        ({"compute": 850, "data": 150}, 0, "waiting for data took 15% of the time: raise train.workers"),
        ({"compute": 700, "data": 100, "validation": 200}, 0, "validation took 20%"),
        ({"compute": 970, "data": 30}, 0, None),
        ({"compute": 100, "start-up": 900}, 0, None),
        ({"compute": 850, "data": 150}, 3000, "the queue took 75%"),
    ],
)
def test_the_advice_names_the_largest_loss_that_a_setting_can_reduce(seconds, queued, advice):
    only = attempt(0, 9, 9, "completed", "finish", seconds=seconds, start_time=queued, end_time=queued + 1000)
    found = status_of("completed", only).as_dict()
    assert found["goodput"] == seconds["compute"] / 1000
    assert found["advice"].startswith(advice) if advice else found["advice"] is None


def test_the_advice_after_a_hang():
    hung = attempt(0, 5, 5, "hung", "restart", seconds={"start-up": 10, "compute": 390}, end_time=1000)
    assert status_of("running", hung).advice == "hangs took 60% of the time: lower recovery.hang_timeout"
    assert status_of("failed", hung).advice is None


def test_watching_asks_slurm_ever_more_seldom_until_the_records_change(monkeypatch):
    clock, asked, ask = [0], [], slurm_status.CachedQueue()
    monkeypatch.setattr("time.monotonic", lambda: clock[0])
    monkeypatch.setattr(slurm_status, "list_queue", lambda *_, **__: asked.append(clock[0]) or {})
    for clock[0] in range(0, 130, 5):
        ask([status_of("running", attempt(0, clock[0], 0, "preempted" if clock[0] >= 120 else None)).history])
    assert asked == [0, 5, 10, 20, 40, 70, 100, 120, 125]


@pytest.mark.parametrize(
    ("attempts", "seconds_per_step"),
    [
        ([(0, 100, 200)], 2),
        ([(0, 1, 0.8)], None),  # the first step's trials and a save
        ([(0, 90, 0.001)], None),  # a save has reported its step before the clock was read again
        ([(0, 99, 99), (99, 100, 0.9)], 0.999),
        ([(0, 100, 200), (100, 100, 30)], 2),  # it has only validated since the restart
        ([(0, 50, 500), (50, 100, 50)], 1),  # on more nodes
    ],
)
def test_the_time_left_goes_by_the_latest_steps_that_took_long_enough_to_tell(attempts, seconds_per_step):
    records = [
        attempt(start, end, end, "preempted", "requeue", seconds={"start-up": 60, "compute": seconds}, total_steps=1000)
        for start, end, seconds in attempts
    ]
    status = status_of("pending", *records)
    assert status.eta_seconds == pytest.approx(seconds_per_step and (1000 - status.step) * seconds_per_step)


def test_no_time_is_left_past_the_expected_length():
    past = attempt(0, 12, 12, None, seconds={"compute": 120}, total_steps=10)  # a script's later epochs were longer
    assert status_of("running", past).eta_seconds == 0
