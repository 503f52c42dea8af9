"""Several trainings in one command, each against the same code without launcher."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

import launcher
from launcher import Session
from launcher.errors import UserError
from launcher.job.weights.export import export_weights
from launcher.runs.directory import Run
from tests.contract.commands import assert_same_bits, command, exported
from tests.support.attempts import STOPPED, attempt, new_run, term
from tests.support.runs import metrics


def train(fold, stops, steps=6, patience=None):
    """`stops` has the folds and steps at which a signal comes, each once."""
    model = nn.Linear(2, 1)
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)
    session = Session(model=model, optimizer=optimizer)
    for step in session.steps(steps):
        loss = (model(torch.randn(4, 2)) - fold).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        session.log(fold=fold)
        if (fold, step) in stops:
            stops.remove((fold, step))
            term()
        if step == patience:
            break
    return model.state_dict()


def folds(stops, patience=None):
    """Each goes on with the random numbers of the one before."""
    torch.manual_seed(0)
    return [train(fold, stops, patience=patience) for fold in (1, 2, 3)]


def folds_unless_done(stops, done):
    for fold in (1, 2, 3):
        if fold not in done:
            torch.manual_seed(fold)
            done[fold] = train(fold, stops)
    return done


def stages_unless_done(stops, done):
    if not done:
        torch.manual_seed(0)
        done.append(train(len(done), stops))
    torch.manual_seed(0)
    done.append(train(len(done), stops))
    return done


def through_stops(run, script, stops, *arguments, **keywords):
    for _ in range(len(stops)):
        assert attempt(run, script, stops, *arguments, **keywords) == STOPPED
    return attempt(run, script, stops, *arguments, **keywords)


@pytest.mark.parametrize("patience", [None, 4])
def test_folds_in_one_process_keep_their_own_state_and_the_steps_count_on(run, patience):
    new_run(run, log={"every_steps": 1})
    ours = through_stops(run, folds, [(1, 2), (2, 0), (2, 3), (3, 1)], patience)
    assert_same_bits(ours, attempt(None, folds, [], patience))
    length = 5 if patience else 6
    logged = {line["step"]: line["fold"] for line in metrics(run)}
    assert logged.items() <= {step + 1: step // length + 1 for step in range(3 * length)}.items()
    assert len(logged) >= 3 * (length - bool(patience))
    assert (run / "checkpoints/training-2.pt").resolve() == Run(run).checkpoint(9 if patience else 12)


@pytest.mark.parametrize(
    ("script", "done", "stop"), [(folds_unless_done, dict, (2, 2)), (stages_unless_done, list, (1, 2))]
)
def test_a_script_may_pass_over_what_it_has_finished(run, script, done, stop):
    assert_same_bits(through_stops(run, script, [stop], done()), attempt(None, script, [], done()))


def test_stages_go_on_with_one_model_and_one_generator(run):
    def stages(stops):
        torch.manual_seed(0)
        optimizer = torch.optim.AdamW((model := nn.Linear(1, 1)).parameters())
        batches = (torch.ones(1) * each for each in range(99))
        for rate in (0.1, 0.01, 0.001):
            optimizer.param_groups[0]["lr"] = rate
            for step in Session(model=model, optimizer=optimizer).steps(3):
                optimizer.zero_grad()
                model(next(batches)).square().backward()
                optimizer.step()
                if (rate, step) in stops:
                    stops.remove((rate, step))
                    term()
        return model.state_dict()

    assert_same_bits(through_stops(run, stages, [(0.01, 1), (0.001, 0)]), attempt(None, stages, []))


def test_the_results_and_the_exported_step_are_the_last_trainings_own(run):
    def script(stops):
        for name in ("first", "second"):
            session = Session(model=nn.Linear(1, 1))
            for step in session.steps(4):
                session.log({name: step})
                if (name, step) in stops:
                    stops.remove((name, step))
                    term()

    through_stops(new_run(run, log={"every_steps": 1}), script, [("first", 1), ("second", 1), ("second", 2)])
    assert json.loads((run / "results.json").read_text()) == {"step": 8, "second": 3}
    assert export_weights(run, run.with_name("weights.pt")) == 8


def test_trainings_that_cannot_be_told_apart_are_refused(run):
    def script():
        while True:
            train(0, [])

    for _ in range(2):  # also at a resume, which might pass over the first
        with pytest.raises(UserError, match="cannot be told from the first"):
            attempt(run, script)
    assert Run(run).checkpoint_steps() == [6]


def test_folds_in_another_order_and_a_shared_iterator_are_refused(run, tmp_path):
    def script(folders):
        for folder in folders:
            train(len(folder.name), [(2, 1)])

    assert attempt(run, script, [Path("de"), Path("fra")]) == STOPPED
    with pytest.raises(UserError, match="none of the trainings"):
        attempt(run, script, [Path("fra"), Path("de")])

    def stages():
        batches = iter(torch.utils.data.DataLoader(range(9)))
        for _stage in (1, 2):
            for _ in Session().steps(2):
                next(batches)

    with pytest.raises(UserError, match="left from an earlier training"):
        attempt(tmp_path / "stages", stages)


def test_a_finished_fold_cannot_grow_and_an_unknown_one_takes_no_others_state(run):
    def script(values, steps=6):
        for fold in values:
            train(fold, [(2, 2)], steps)

    def start(*arguments):
        return attempt(run, script, *arguments)

    assert start([1, 2]) == STOPPED
    with pytest.raises(UserError, match="none of the trainings"):
        start([7, 8])
    with pytest.raises(UserError, match="had ended after 6 steps goes on now"):
        start([1, 2], 9)


FOLD = """
import json, os, pathlib, signal, sys, torch, launcher

fold = int(sys.argv[1])
weight = torch.nn.Parameter(torch.zeros(1))
optimizer = torch.optim.SGD([weight], 0.125)
for step in launcher.Session(model=torch.nn.ParameterList([weight]), optimizer=optimizer).steps(5):
    print(fold, step, file=open("steps", "a"), flush=True)
    if (fold, step) == (2, 3) and os.environ["LAUNCHER_ATTEMPT"] == "1":
        raise ValueError("a bad sample")
    optimizer.zero_grad()
    (weight - fold).square().sum().backward()
    optimizer.step()
pathlib.Path(f"fold-{fold}.json").write_text(json.dumps(weight.item()))
"""


@pytest.mark.slow
@pytest.mark.parametrize("unless_done", ["", "test -e fold-$fold.json ||"])
def test_folds_in_a_shell_loop_lose_no_step_to_a_crash(run, tmp_path, unless_done):
    (tmp_path / "train.py").write_text(FOLD)
    (tmp_path / "folds.sh").write_text(f"set -e; for fold in 1 2 3; do {unless_done} python train.py $fold; done")
    command("run", "--local", "--run-dir", run, "--", "bash", "folds.sh", cwd=tmp_path)
    weights = [json.loads((tmp_path / f"fold-{fold}.json").read_text()) for fold in (1, 2, 3)]
    assert weights == [fold * (1 - 0.75**5) for fold in (1, 2, 3)]
    assert len((tmp_path / "steps").read_text().splitlines()) == 3 * 5 + 1
    status = launcher.status(run)
    assert [(each["start_step"], each["end_step"], each["reason"]) for each in status["attempts"]] == [
        (0, 8, "crashed"),
        (8, 15, "completed"),
    ]
    assert "a bad sample" in json.dumps(status) and exported(run)["0"].item() == weights[-1]
