"""Can the check of the streams' order fail? Each wait in launcher's source is left out in turn."""

import ast
from pathlib import Path

import pytest

from launcher import UserError
from tests.contract.trials import Program, Trial
from tests.gpu import test_training
from tests.standin.cuda_standin import WAITS

CHECKOUT = Path(__file__).parents[2]


def places_of_waits():
    return [
        f"{path.relative_to(CHECKOUT)}:{node.func.end_lineno}"
        for path in sorted((CHECKOUT / "launcher").rglob("*.py"))
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call) and getattr(node.func, "attr", None) in WAITS
    ]


TESTS = [  # the quickest first
    lambda folder: test_training.test_a_session_that_never_waits_saves_and_logs_what_was_queued(folder, logs=True),
    lambda folder: test_training.test_a_session_that_never_waits_saves_and_logs_what_was_queued(folder, logs=False),
    test_training.test_a_host_that_runs_ahead_still_stops_and_skips_no_step,
    lambda folder: test_training.test_validation_and_logged_means_equal_those_on_the_cpu(folder, gpus=1),
    test_training.test_a_checkpoint_that_is_copied_beside_the_next_step_is_that_of_a_stop,
    lambda folder: test_training.test_validation_and_logged_means_equal_those_on_the_cpu(folder, gpus=2),
    lambda folder: Trial(Program("fit.py", ranks=2, device="cuda"), folder).start(),
]


def first_complaint(standin, tmp_path_factory):
    for test in TESTS:
        try:
            test(tmp_path_factory.mktemp("runs"))
        except (AssertionError, UserError) as error:
            return repr(error)
        if events := standin.events("race", "early-free"):
            return str(events[0])
    return None


@pytest.mark.gpu
@pytest.mark.long
@pytest.mark.parametrize("place", ["", *places_of_waits()])
def test_a_test_fails_without_the_wait_and_none_with_all(standin, place, monkeypatch, tmp_path_factory):
    monkeypatch.setenv("STANDIN_LEAVE_OUT", place)
    print("Complaint:", complaint := first_complaint(standin, tmp_path_factory))
    standin.clear()
    assert bool(complaint) == bool(place)
