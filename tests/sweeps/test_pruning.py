"""The decisions of `--prune`, on files alone."""

import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher.actions import launching
from launcher.actions.running import plan_run
from launcher.config.layers import Flags
from launcher.config.schema import Prune
from launcher.runs import rungs
from launcher.runs.events import write_progress
from launcher.runs.history import Attempt
from launcher.runs.protocol import Failure, ProgressRecord
from launcher.supervisor.pruning import Pruner

SETTINGS = Prune(key="val/loss", mode="min", first_step=10)


@pytest.fixture
def runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    launching.create(plan := plan_run(["true", "{a}"], [], Flags(local=True), "sweep", ["a=0,1,2,3,4,5"]))
    return [planned.run for planned in plan.runs]


def log(run, values, name="val/loss", **more):
    with run.metrics.open("a") as file:
        file.writelines(json.dumps({"step": step, name: value, **more}) + "\n" for step, value in values.items())


def after(run, values, settings=SETTINGS, earlier=(), **options):
    """A new attempt's pruner, once the run has logged these values."""
    log(run, values, **options)
    (pruner := Pruner(run, 1, settings, earlier)).look()
    return pruner


def compared_steps(run):
    return [json.loads(line)["step"] for line in run.comparisons.read_text().splitlines()]


@given(st.lists(st.none() | st.floats(-1e300, 1e300), min_size=1, max_size=12), st.sampled_from(["min", "max"]))
def test_a_place_counts_the_better_results_so_far(tmp_path_factory, values, mode):
    sweep, sign = tmp_path_factory.mktemp("sweep"), 1 if mode == "min" else -1
    for member, value in enumerate(values):
        better = [
            each for each in values[:member] if value is None or (each is not None and sign * each < sign * value)
        ]
        view = rungs.Rungs(sweep, Prune(key="../a b", mode=mode), member)
        assert view.place(0, value) == view.place(0, value) == (1 + len(better), 1 + member)


def test_a_rung_has_a_limited_size_and_the_next_joins_three(tmp_path, monkeypatch):
    monkeypatch.setattr(rungs, "GROUP_RUNS", 2)
    for rung, sizes in enumerate([[1, 2, 1, 2, 1, 2, 1], [1, 2, 3, 4, 5, 6, 1]]):
        assert [rungs.Rungs(tmp_path, SETTINGS, member).place(rung, 1)[1] for member in range(7)] == sizes


def test_the_best_third_goes_on_and_a_requeue_changes_no_decision(runs):
    values = [5, 6, 1, 2, 3, 1.5]
    verdicts = [after(run, {5: value, 10: 9}).why_pruned for run, value in zip(runs, values, strict=True)]
    assert [verdict is None for verdict in verdicts] == [True, False, True, False, False, True]
    assert verdicts[4] == "at step 10, val/loss 3 had place 3 of 5"

    assert after(runs[0], {10: 5, 20: 5}).why_pruned is None  # although it is no longer among the best
    assert after(runs[1], {10: 0}).why_pruned == verdicts[1]
    assert after(runs[2], {30: 1, 60: 1, 90: 1}).why_pruned is None
    assert after(runs[0], {30: 4}).why_pruned == "at step 30, val/loss 4 had place 2 of 2"
    assert [compared_steps(run) for run in runs[:3]] == [[10, 30], [10], [10, 30, 90]]
    assert after(runs[1], {30: 9}, earlier=[Attempt(1, action="prune")]).why_pruned is None  # taken up again


@pytest.mark.parametrize(
    ("first_step", "total", "logged", "compared"),
    [
        (10, None, range(0, 300, 50), [50, 100]),  # a value counts once
        (10, 90, range(1, 91), [10, 30]),  # nothing is saved at the end
        (None, None, range(0, 100, 7), [7, 21, 63]),
        (None, 270, range(1, 271), [30, 90]),
        (None, 270, range(45, 271, 45), [45, 135]),
    ],
)
def test_where_it_compares(runs, first_step, total, logged, compared):
    write_progress(runs[0], 1, ProgressRecord(start_step=0, end_step=0, saved_step=0, total_steps=total))
    after(runs[0], dict.fromkeys(logged, 1), SETTINGS.model_copy(update={"first_step": first_step}))
    assert compared_steps(runs[0]) == compared


def test_a_run_that_diverges_is_pruned_even_if_it_is_the_first(runs):
    assert after(runs[0], {1: 1, 2: math.nan}).why_pruned == "at step 2, it had diverged"
    assert after(runs[1], {1: math.inf, 10: math.inf}).why_pruned == "at step 10, it had diverged"
    assert after(runs[2], {10: 0.1}, loss=math.nan).why_pruned == "at step 10, it had diverged"
    assert after(runs[3], {0: math.nan, 5: 2, 6: None, 10: 1}).why_pruned is None
    (pruner := after(runs[4], {})).conclude(Failure("error", "", step=4, has_diverged=True), completed=False)
    assert pruner.why_pruned == "at step 4, it had diverged"


def test_a_key_that_is_not_logged_is_an_error_that_names_the_others(runs):
    assert after(runs[0], {10: 1, 20: 1}, name="loss", acc=1).error is None  # a validation may yet come
    assert (
        "not logged 'val/loss' by step 30. It has logged acc, loss."
        in after(runs[0], {30: 1}, name="loss").error.message
    )
    (pruner := after(runs[1], {})).conclude(None, completed=True)
    assert "metrics.jsonl has no values" in pruner.error.message
    runs[1].metrics.write_text('{"epoch": 1, "val/loss": 2}\n')
    (pruner := Pruner(runs[1], 1, SETTINGS, ())).conclude(None, completed=True)
    assert 'a number as its "step"' in pruner.error.message and "no values" not in pruner.error.message


def test_it_follows_a_file_that_is_cut_off_or_whose_last_line_grows(runs):
    pruner = after(runs[0], {1: 1, 2: 1, 10: 1}, name="loss")
    texts = ['{"step": 9, "loss": 22}\n{"step": 10, "loss": 1', '{"step": 9, "loss": 22}\n{"step": 10, "loss": 1}\n']
    texts += [texts[1].replace("1}", '1, "val/loss": 2}'), '{"step": 30, "val/loss": 1}\n' + '{"step": 31}\n' * 9]
    for text in texts:
        runs[0].metrics.write_text(text)
        pruner.look()
    assert compared_steps(runs[0]) == [10, 30]
