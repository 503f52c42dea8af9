"""The list of a run's changes, from records that are written here by hand."""

from launcher.config.schema import Command, Config, Optimizer
from launcher.runs.changes import Change, inherit_settings, read_changes
from launcher.runs.directory import Run, write_config
from launcher.runs.events import record_event
from launcher.runs.history import read_history
from launcher.runs.protocol import Ended, Started, Submitted

LR = "optimizers.default.lr"


def with_rate(lr):
    return Config(job="a:B", optimizers={"default": Optimizer(lr=lr)})


def submit(run, config, *attempts):
    """Each attempt is the step that it started from, and the one that it saved."""
    history = read_history(run)
    number = len(history.submissions) + 1
    record_event(run.submission_file(number), Submitted(backend="local"))
    if number > 1:
        write_config(run.submission_file(number, "config.json"), config)
    for attempt, (start, saved) in enumerate(attempts, len(history.attempts) + 1):
        record_event(run.attempt_file(attempt), Started(submission=number, ranks=1))
        steps = {"start_step": start, "end_step": saved, "saved_step": saved}
        record_event(run.attempt_file(attempt), Ended(action="stop", reason="signal", end_time=0, **steps))


def test_each_change_stands_at_the_step_from_which_it_holds(tmp_path):
    run = Run.create(tmp_path / "run", with_rate(0.1))
    submit(run, with_rate(0.1), (0, 4), (4, 10))
    assert read_changes(run) == []
    submit(run, with_rate(0.2), (10, 10))
    submit(run, with_rate(0.3), (10, 15), (15, 20))
    submit(run, with_rate(0.4))
    assert read_changes(run) == [Change(10, LR, 0.1, 0.3), Change(20, LR, 0.3, 0.4)]
    assert str(read_changes(run)[0]) == f"{LR}: 0.1 -> 0.3"

    branch = Run.create(tmp_path / "branch", with_rate(0.5))
    inherit_settings(branch, run, 15)
    submit(branch, with_rate(0.5), (15, 30))
    assert read_changes(branch) == [Change(10, LR, 0.1, 0.3), Change(15, LR, 0.3, 0.5)]

    submit(run, with_rate(0.4), (4, 30))  # the later checkpoints were damaged
    assert read_changes(run) == [Change(4, LR, 0.1, 0.4)]


def test_a_command_without_steps_has_changes_without_steps(tmp_path):
    configs = [Config(command=Command(words=["train", word], folder=tmp_path)) for word in "abc"]
    run = Run.create(tmp_path / "run", configs[0])
    for config in configs:
        submit(run, config, (None, None))
    assert [(change.step, change.after) for change in read_changes(run)] == [
        (None, ["train", "b"]),
        (None, ["train", "c"]),
    ]
