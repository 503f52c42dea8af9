import os
import shutil
from types import SimpleNamespace

import pytest

import launcher
from launcher import UserError
from launcher.cli.live import print_outcome
from launcher.core.progress import ProgressReporter, Stopwatch
from launcher.runs.directory import Run, runs_under
from launcher.runs.events import failed_event, first_failure, rank_events, read_progress, record_event
from launcher.runs.files import WRITE_BACK_BYTES, publishing, read_records, write_json
from launcher.runs.goodput import time_spent
from launcher.runs.heartbeat import Heartbeat, Watchdog, last_beat
from launcher.runs.history import Attempt, History, Submission
from launcher.runs.protocol import Failed, Failure, Signalled, Stopped
from launcher.slurm.status import status_of
from launcher.supervisor.attempts import OpenAttempt
from launcher.supervisor.claims import claim
from tests.support.runs import EXTRAS, LINE, make_run


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    (path := tmp_path / "file").write_text("old")
    with pytest.raises(RuntimeError), publishing(path) as file:
        file.write(b"half")
        raise RuntimeError
    assert path.read_text() == "old" and os.listdir(tmp_path) == ["file"]


def test_a_large_file_is_whole_though_its_pages_are_given_up_on_the_way(tmp_path):
    pieces = [bytes([number]) * (WRITE_BACK_BYTES // 3 + number) for number in range(7)]
    with publishing(path := tmp_path / "file") as file:
        file.writelines(pieces)
    assert path.read_bytes() == b"".join(pieces)


def test_half_a_line_is_passed_over(tmp_path):
    (path := tmp_path / "lines").write_bytes(b'{"a": 1}\n{"a": \n{"a": 3}\n{"a": "\xc3')
    assert read_records(path) == [{"a": 1}, {"a": 3}]


def test_of_two_commands_that_both_saw_a_stopped_run_one_gets_it(run):
    seen = status_of(Run(make_run(run)))
    assert claim(seen, "local") == 1
    with pytest.raises(UserError, match="Another command has just started"):
        claim(seen, "local")


def test_steps_that_were_never_saved_do_not_renew_the_budget(run):
    run = Run(make_run(run, {"recovery.max_failures": 3}))
    actions = []
    for _ in range(3):
        attempt = OpenAttempt(run, 1, 1, None, supervised=True)
        write_json(run.attempt_file(attempt.number, "progress.json"), {"start_step": 0, "end_step": 7, "saved_step": 0})
        actions.append(attempt.close(failure=Failure("hung", "No progress.")).action)
    assert actions == ["restart", "restart", "fail"]


def test_the_first_failure_is_the_cause_even_if_its_echo_was_recorded_sooner():
    records = [
        Failed(rank=0, kind="peer", message="Connection closed by peer"),
        Failed(rank=0, kind="crashed", message="The process exited with code 1"),
        Failed(rank=2, kind="killed", message="SIGKILL"),
    ]
    assert first_failure(records).rank == 2


def test_where_the_time_went():
    def attempt(start, steps, **seconds):
        length = sum(seconds.values()) + 6
        phases = {"start-up": 5, **seconds}
        return Attempt(
            1, 1, start_time=start, end_time=start + length, start_step=steps[0], end_step=steps[1], seconds=phases
        )

    attempts = [
        attempt(30, (0, 100), data=10, compute=90),
        Attempt(2, 1, start_time=140, end_time=143),
        attempt(150, (80, 200), compute=120, saving=2, validation=7),
    ]
    spent = time_spent(History([Submission(1, time=0, job_id="7")], attempts), kept_step=200)
    assert spent.seconds == pytest.approx(
        {"useful steps": 192, "waiting for data": 10, "repeated work": 18}
        | {"validation": 7, "saving": 2, "start-up": 13, "other": 2}
    )
    assert spent.queued == 30 + 4 + 7 and spent.goodput == pytest.approx(192 / 244)


def test_the_watchdog_counts_silence_but_not_a_suspension_or_a_slow_start(run, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr("time.monotonic", lambda: clock[0])
    run = Run(make_run(run))
    watchdog = Watchdog(lambda: last_beat(run), hang_seconds=10)

    def trips_within(seconds, starting=False):
        for _ in range(seconds):
            clock[0] += 1
            if watchdog.has_tripped(starting):
                return True
        return False

    assert not trips_within(100, starting=True)
    Heartbeat(run, 10).beat()
    assert not trips_within(5)
    clock[0] += 3600
    assert not trips_within(2) and trips_within(5)


def test_a_claim_holds_before_its_line_is_written(run):
    run = Run(make_run(run))
    run.submission_file(1).touch()
    with pytest.raises(UserError, match="Another command is just starting"):
        claim(status_of(run), "local")
    os.utime(run.submission_file(1), (0, 0))  # its writer died long ago
    assert claim(status_of(run), "local") == 2


def test_a_run_that_has_only_its_checkpoints_resumes(run):
    trainer = launcher.Trainer(make_run(run, {"callbacks": [{"name": f"{EXTRAS}:StopAt", "steps": [5]}]}, LINE))
    with pytest.raises(SystemExit):
        trainer()
    for folder in ("events", "logs"):
        shutil.rmtree(run / folder)
    assert runs_under(run.parent) == [Run(run)] and launcher.status(run)["step"] == 5
    launcher.resume(run)
    [attempt] = launcher.status(run)["attempts"]
    assert (attempt["start_step"], attempt["end_step"], attempt["reason"]) == (5, 8, "completed")


@pytest.mark.parametrize(
    ("kind", "advice"),
    [("error", None), ("crashed", "after fixing the code"), ("killed", "once the cause is mended")],
)
def test_resume_is_advised_only_where_it_can_help(run, capsys, kind, advice):
    run = Run(make_run(run, {"recovery.max_failures": 1}))
    attempt = OpenAttempt(run, claim(status_of(run), "local"), 1, None, supervised=True)
    record_event(run.rank_file(1, 0), failed_event(Failure(kind, "It broke.", rank=0)))
    attempt.close()
    assert print_outcome(run.path, [run]) == 1
    output = capsys.readouterr().out
    assert advice in output if advice else "resume" not in output
    with pytest.raises(UserError, match="Continue it with `launcher resume`" if advice else "has failed. Choose"):
        launcher.create(LINE, run_dir=run.path)


def test_the_files_of_a_past_attempts_many_ranks_become_one_that_says_the_same(run):
    run = Run(make_run(run))
    OpenAttempt(run, 1, 100, None, supervised=True)
    for rank in range(100):
        record_event(run.rank_file(1, rank), Signalled() if rank == 70 else Stopped())
        record_event(run.rank_file(1, rank), Failed(kind="killed", message="SIGKILL", rank=rank))
    before = rank_events(run, 1)
    OpenAttempt(run, 1, 100, None, supervised=True)
    assert rank_events(run, 1) == before and first_failure(before).rank == 70
    assert len(list(run.events.glob("*rank*"))) == 1


@pytest.mark.parametrize(("silence", "counted"), [(0.5, 10.5), (600, 10)])
def test_a_hang_that_ends_in_an_error_is_not_time_spent_on_steps(run, monkeypatch, silence, counted):
    clock, run = [0.0], Run(make_run(run))
    monkeypatch.setattr("time.perf_counter", lambda: clock[0])
    attempt = SimpleNamespace(run=run, check_identity=bool, number=1, steps_before=0, is_repeating=False)
    stopwatch = Stopwatch()
    progress = ProgressReporter(attempt, True, Heartbeat(run, 10), stopwatch)
    stopwatch.switch("compute")
    clock[0] += 10
    progress.begin(0, None, {})
    clock[0] += silence
    progress.stop_clock()
    progress.report()
    assert read_progress(run, 1).seconds["compute"] == counted
