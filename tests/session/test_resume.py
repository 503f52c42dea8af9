"""Wherever a Session's loop is stopped, it ends with the bits of a loop that has no Session."""

import signal

import pytest
import torch

import launcher
from tests.contract.commands import checkpoint_steps, curves, exported, notes
from tests.session.loops import LOADERS, assert_same, in_epochs, in_steps, with_endless_loader
from tests.support.attempts import STOPPED, attempt, new_run, term
from tests.support.runs import attempts


def assert_resumes_at(stops, run, loop, *arguments, **options):
    for stop in stops:
        assert attempt(run, loop, *arguments, stop_at=stop, **options) == STOPPED
    assert_same(attempt(run, loop, *arguments, **options), loop(*arguments, plain=True, **options))


def test_steps_stopped_anywhere(tmp_path, run):
    assert_resumes_at([1, 2, 5, 9], new_run(run, log={"every_steps": 4}), in_steps)
    ends = [(0, 1, "signal"), (1, 2, "signal"), (2, 5, "signal"), (5, 9, "signal"), (9, 9, "completed")]
    assert attempts(run) == ends and not notes(run)
    attempt(undisturbed := new_run(tmp_path / "undisturbed", log={"every_steps": 4}), in_steps)
    assert curves(run) == curves(undisturbed) and [line["step"] for line in curves(run)] == [4, 8, 9]
    status = launcher.status(run)
    assert (status["step"], status["total_steps"], status["state"]) == (9, 9, "completed")
    assert status["goodput"] > 0 and status["metrics"]["loss"] == curves(run)[-1]["loss"]


@pytest.mark.parametrize("kind", [kind for kind in LOADERS if kind != "sharded"])
@pytest.mark.slow
def test_epochs_stopped_in_the_middle_and_at_the_edges(tmp_path, run, kind):
    assert_resumes_at([1, 3, 4, 5, 9], run, in_epochs, kind)
    assert [end for _, end, _ in attempts(run)] == [1, 3, 4, 5, 9, 9] and not notes(run)
    attempt(tmp_path / "undisturbed", in_epochs, kind)
    assert curves(run) == curves(tmp_path / "undisturbed")
    assert [line["step"] for line in curves(run) if "validation" in line] == [3, 6, 9]


@pytest.mark.parametrize("kind", ["shuffled", "own generator", "stateful"])
def test_a_checkpoint_between_epochs(run, kind):
    attempt(new_run(run, checkpoint={"every_epochs": 2}), in_epochs, kind)
    assert checkpoint_steps(run) == [6, 9]
    (run / "checkpoints" / "step-000000009.pt").unlink()
    assert_resumes_at([], run, in_epochs, kind)
    assert attempts(run)[-1] == (6, 9, "completed") and launcher.status(run)["total_steps"] == 9


def test_a_completed_loop_is_skipped_or_extended(run):
    for epochs in (2, 2, 3):
        assert_resumes_at([], run, in_epochs, "shuffled", epochs=epochs)
    assert [(start, end) for start, end, _ in attempts(run)] == [(0, 6), (6, 6), (6, 9)]


def test_a_stateful_loader_keeps_its_place_in_steps(run):
    assert_resumes_at([1, 3, 4, 8], run, with_endless_loader)


def test_a_save_waits_for_the_end_of_a_gradient_accumulation(run):
    assert_resumes_at([1, 5], new_run(run, checkpoint={"every_steps": 7, "keep": 9}), in_steps, accumulate=2)
    assert checkpoint_steps(run) == [2, 6, 8, 9]


@pytest.mark.slow
def test_a_compiled_model_has_plain_keys_and_resumes_without_its_wrapper(run):
    assert attempt(run, in_steps, stop_at=2, wrap=lambda model: torch.compile(model, backend="eager")) == STOPPED
    assert "first.weight" in exported(run)
    assert_resumes_at([], run, in_steps)


def test_saves_by_the_clock_and_keeps_the_newest(run):
    attempt(new_run(run, checkpoint={"every_minutes": 1e-9, "keep": 2}, log={"every_steps": 1}), in_steps)
    assert checkpoint_steps(run) == [8, 9]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR2])
def test_each_signal_saves_and_then_reaches_the_scripts_own_handler(run, number):
    found = []

    def script():
        signal.signal(number, lambda *_: found.append(checkpoint_steps(run)))
        for step in launcher.Session().steps():
            if step == 39:
                signal.raise_signal(number)

    assert attempt(run, script) == STOPPED
    assert found == [[40]]


def test_what_the_script_does_between_the_session_and_the_loop_is_undone_on_resume(run):
    def script():
        weight = torch.nn.Parameter(torch.zeros(()))
        session = launcher.Session(weight=weight)
        restored = weight.item()
        weight.data.fill_(100)  # as by loading pretrained weights
        for _ in session.steps(2):
            weight.data += 1
        return restored, weight.item()

    assert [attempt(run, script) for _ in range(2)] == [(0, 102), (102, 102)]


def as_in_a_cuda_graph(accumulate, stop_at=None):
    """Its updates call no hook, leave the gradients, and go to the tensors that the optimizer had before the loop."""
    weight, rate = torch.nn.Parameter(torch.ones(3)), torch.tensor(0.1)
    optimizer = torch.optim.SGD([weight], rate, momentum=0.9)
    weight.sum().backward()
    optimizer.step()
    velocity = optimizer.state[weight]["momentum_buffer"]

    def replay(step, rate=rate, velocity=velocity):
        if step % accumulate == 0:
            weight.grad.zero_()
        weight.square().sum().backward()
        if step % accumulate == accumulate - 1:
            weight.data -= rate * velocity.mul_(0.9).add_(weight.grad)

    del rate, velocity
    for step in launcher.Session(weight=weight, optimizer=optimizer).steps(9):
        replay(step)
        optimizer.param_groups[0]["lr"] *= 0.9
        if step == stop_at:
            term()
    return weight.tolist()


@pytest.mark.parametrize(("accumulate", "saved"), [(1, 5), (3, 6)])
def test_updates_that_are_out_of_sight_are_saved_at_once_and_go_on_in_the_same_tensors(run, accumulate, saved):
    assert attempt(run, as_in_a_cuda_graph, accumulate, stop_at=4) == STOPPED
    assert checkpoint_steps(run) == [saved]
    assert attempt(run, as_in_a_cuda_graph, accumulate) == as_in_a_cuda_graph(accumulate)
