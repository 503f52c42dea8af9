"""What people do around and in a Session's loop: each is right, or a clear error."""

import json
import logging
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torchdata.stateful_dataloader import StatefulDataLoader

import launcher
from launcher import Session, UserError
from launcher.runs.directory import Run
from tests.session.loops import assert_same, in_epochs, in_steps
from tests.session.test_resume import curves
from tests.support.attempts import STOPPED, attempt, new_run, term
from tests.support.runs import LINE, attempts, train_here


def test_importing_launcher_imports_no_torch():
    check = "import sys, launcher, launcher.integrations; print({'torch', 'numpy', 'pydantic'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", check], text=True) == "set()\n"


def test_outside_a_run_it_only_counts(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert_same(in_steps(), in_steps(plain=True))
    assert_same(in_epochs("shuffled"), in_epochs("shuffled", plain=True))
    session = Session()
    for step in session.steps(3):
        assert session.step == step and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert session.step == 3 and not list(tmp_path.iterdir())
    assert "launcher saves nothing" in capsys.readouterr().err


def test_lines_hold_means_of_any_single_numbers_and_each_step_once(run):
    def script():
        session = Session()
        for step in session.steps(4):
            loss = torch.tensor([float(step)], requires_grad=True) * 2
            session.log({"train/loss": loss}, array=np.array([step]), flag=step == 0, half=loss.bfloat16(), nan=np.nan)
            loss /= 1000
        session.log(accuracy=np.float32(0.5))

    attempt(new_run(run, log={"every_steps": 2}), script)
    last = {"step": 4, "train/loss": 5, "array": 2.5, "flag": 0, "half": 5, "nan": None, "accuracy": 0.5}
    assert curves(run) == [{"step": 2, "train/loss": 1, "array": 0.5, "flag": 0.5, "half": 1, "nan": None}, last]
    assert json.loads(Run(run).results.read_text()) == last and launcher.status(run)["metrics"]["accuracy"] == 0.5


def test_after_the_loop_signals_and_logging_are_the_scripts_own(run):
    def script():
        before = signal.getsignal(signal.SIGTERM), list(logging.getLogger().handlers)
        for _ in Session().steps(1):
            assert logging.getLogger().handlers == before[1]
        assert signal.getsignal(signal.SIGTERM) == before[0] and Run(run).checkpoint_steps() == [1]
        raise ValueError("the evaluation broke")

    with pytest.raises(ValueError):
        attempt(run, script)
    [only] = launcher.status(run)["attempts"]
    assert (only["reason"], only["failure"]["message"]) == ("crashed", "ValueError: the evaluation broke")


def test_an_exception_saves_nothing_of_its_step(run):
    def script(fails):
        counts = {"begun": 0, "ended": 0}
        for step in Session(counts=counts).steps(5):
            counts["begun"] += 1
            assert not (fails and step == 3)
            counts["ended"] += 1
        return counts

    with pytest.raises(AssertionError):
        attempt(new_run(run, checkpoint={"every_steps": 2}), script, fails=True)
    assert attempt(run, script, fails=False) == {"begun": 5, "ended": 5}
    assert attempts(run) == [(0, 3, "crashed"), (3, 5, "completed")]
    assert launcher.status(run)["attempts"][0]["failure"]["step"] == 3


def test_break_completes_the_run_and_leaves_no_half_step_to_resume_from(run):
    def script():
        session = Session()
        for step in session.steps(100):
            session.log(step_number=step)
            if step == 2:
                break
        return signal.getsignal(signal.SIGINT)

    assert attempt(run, script) is signal.default_int_handler
    assert attempts(run) == [(0, 2, "completed")] and launcher.status(run)["step"] == 2
    assert curves(run) == [{"step": 2, "step_number": 1}] and Run(run).checkpoint_steps() == [2]


def test_break_ends_an_epoch_and_enumerate_keeps_its_numbers(run):
    def script(stop_at=None):
        seen, optimizer = {"batches": []}, torch.optim.SGD([nn.Parameter(torch.zeros(1))])
        session = Session(seen=seen, optimizer=optimizer)
        for epoch in session.epochs(2):
            for number, letter in session.batches(enumerate("abcde")):
                seen["batches"].append((session.step, epoch, number, letter))
                optimizer.step()
                if session.step == stop_at:
                    term()
                if number == 1:
                    break
        return seen["batches"]

    assert [attempt(run, script, stop_at) for stop_at in (1, 2)] == [STOPPED] * 2
    assert attempt(run, script) == [(0, 0, 0, "a"), (1, 0, 1, "b"), (2, 1, 0, "a"), (3, 1, 1, "b")]


def two_loops():
    session = Session()
    for _ in range(2):
        list(session.steps(3))


def two_loaders():
    session = Session()
    for _ in session.epochs(1):
        list(session.batches("ab")), list(session.batches("cd"))


MISTAKES = {
    "best is a float.*a dict": lambda: Session(best=0.5),
    r"notes\.rows is a slice": lambda: Session(notes={"rows": slice(1)}),
    "dict of parameters": lambda: Session(weights={"a": nn.Parameter(torch.zeros(1))}),
    r"loss has the shape \(2,\)": lambda: Session().log(loss=torch.zeros(2)),
    "name is '1', not a single number": lambda: Session().log(name="1"),
    "'step' cannot name": lambda: Session().log(step=1),
    "has one loop": two_loops,
    "belongs inside": lambda: Session().batches("ab"),
    "once in each epoch": two_loaders,
    "Epoch 0 did not loop over": lambda: list(Session().epochs(2)),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_refused_in_a_run_and_outside_one_and_never_retried(run, message):
    for where in (None, run):
        with pytest.raises(UserError, match=message):
            attempt(where, MISTAKES[message])
    assert attempts(run)[0][2] == "error"


def hides_its_loader():
    session = Session(loader=(loader := StatefulDataLoader(range(3))))
    for _ in session.epochs(1):
        session.batches(enumerate(loader))


def over(data, **objects):
    session = Session(**{"model": nn.Linear(1, 1)} | objects)
    for _ in session.epochs(1):
        for item in session.batches(data):
            if item == "c":
                term()


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (lambda: over("abcd", average=nn.Linear(1, 1)), "holds model, but the Session was given average, model"),
        (lambda: over("abcd", model=nn.Linear(2, 1)), r"model no longer fits .*step-000000003\.pt"),
        (lambda: over("ab"), "had come to batch 3, but now ends after 2"),
        (lambda: Session(model=nn.Linear(1, 1)).steps(3), r"saved in session\.epochs"),
        (lambda: [Session(model=nn.Linear(1, 1)), Session()], "A run has one Session"),
    ],
)
def test_a_script_that_no_longer_fits_its_checkpoint_is_refused(run, script, message):
    assert attempt(run, over, "abcd") == STOPPED
    with pytest.raises(UserError, match=message):
        attempt(run, script)
    assert Run(run).checkpoint_steps() == [3]


def test_what_is_not_its_run_is_refused(tmp_path, run):
    with pytest.raises(UserError, match="may hide a loader"):
        attempt(tmp_path / "hidden", hides_its_loader)
    with pytest.raises(UserError, match="saved by a Job, not by a Session"):
        attempt(train_here(run, config=LINE), Session)
    with pytest.raises(UserError, match="which is not a run"):
        attempt(tmp_path, Session)


def test_a_run_that_was_started_by_hand_is_resumed_by_hand(run):
    assert attempt(run, in_steps, stop_at=1) == STOPPED
    with pytest.raises(UserError, match="Start its script again, with LAUNCHER_RUN="):
        launcher.resume(run)


def test_updates_in_a_compiled_function_are_seen(run):
    def script():
        weight = nn.Parameter(torch.zeros(1))
        optimizer = torch.optim.SGD([weight])
        update = torch.compile(lambda: optimizer.step(), backend="eager")
        for step in Session(weight=weight, optimizer=optimizer).steps(9):
            weight.sum().backward()
            update()
            if step == 3:
                term()

    assert attempt(run, script) == STOPPED and Run(run).checkpoint_steps() == [4]
