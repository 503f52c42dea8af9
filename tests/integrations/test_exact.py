"""Stopped after every step, a script ends as it does without launcher. FRAMEWORK_SEEDS sets how many are drawn."""

import multiprocessing
import os
import random
from concurrent.futures import ProcessPoolExecutor

import pytest
from numpy.testing import assert_equal

from tests.integrations import fits, trainings
from tests.support import attempts
from tests.support.attempts import STOPPED, attempt, attempt_on, new_run

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def long(*scripts):
    return [pytest.param(words, marks=pytest.mark.long) for words in scripts]


def assert_exact(run, script, words):
    plain, stops = script(words, run.with_name("plain")), 0
    while (result := attempt(run, script, words, run.with_name("own"), stop=0)) == STOPPED:
        stops += 1
        assert stops < 40
    assert stops >= 3
    for name, value in plain.items():
        assert_equal(result[name], value, name)


@pytest.mark.parametrize(
    "words",
    [
        "shuffled best early plateau",
        "stateful schedules often ema max-steps",
        "stream manual limited",
        "reloaded finetune accumulate",
        *long("workers schedules accumulate", "persistent schedules", "stateful-stream often"),
        *long("two limited swa", "mined growing"),
    ],
)
def test_lightning(run, words):
    assert_exact(run, fits.fit, words)


@pytest.mark.parametrize(
    "words",
    [
        "shuffled eval-first schedules early",
        "stream accumulate often",
        *long("shuffled lora", "workers accumulate", "persistent often", "persistent eval-first"),
    ],
)
def test_the_trainer(run, words):
    assert_exact(run, trainings.train, words)


def two_fits(words, folder, stop=None):
    return {stage: fits.fit(f"{words} {stage}", folder / stage, stop) for stage in ("limited", "max-steps")}


def two_trains(words, folder, stop=None):
    return {stage: trainings.train(stage, folder / stage, stop) for stage in words.split()}


@pytest.mark.parametrize(
    ("script", "words"), [(two_fits, "shuffled"), pytest.param(two_trains, "shuffled stream", marks=pytest.mark.long)]
)
def test_two_trainings_in_one_script(run, script, words):
    assert_exact(run, script, words)


@pytest.mark.long
def test_files_of_steps_that_a_crash_has_undone_are_written_again_under_their_names(run):
    plain, folder = fits.fit("shuffled best", run.with_name("plain")), run.with_name("own")
    new_run(run, recovery={"checkpoints": False})
    for _ in range(5):
        assert attempt(run, fits.fit, "shuffled best", folder, stop=0) == STOPPED
    with pytest.raises(MemoryError):
        attempt(run, fits.fit, "shuffled best", folder, crash_at=10)
    assert attempt(run, fits.fit, "shuffled best", folder) == plain


def fork_the_ranks():
    attempts.FORKS = multiprocessing.get_context("fork")


@pytest.fixture(scope="module")
def parent_of_ranks():
    """A process that imports the libraries once, and never trains, so that it is safe to fork."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), fork_the_ranks) as pool:
        yield pool


@pytest.mark.long
@pytest.mark.parametrize("seed", range(int(os.environ.get("FRAMEWORK_SEEDS", 4))))
@pytest.mark.parametrize("parts", [fits, trainings], ids=["lightning", "trainer"])
def test_a_script_of_random_parts(run, parts, seed, parent_of_ranks):
    draw, script = random.Random(seed), fits.fit if parts is fits else trainings.train
    words, ranks = " ".join([draw.choice(parts.LOADERS), *draw.sample(parts.OTHERS, 3)]), 3 - seed % 3
    stops = [draw.randrange(2), *sorted(draw.sample(range(2, 12), 2)), None]
    print(words, ranks, stops)
    if ranks == 1:
        assert_exact(run, script, words)
    else:
        assert_exact_on(ranks, run, script, words, stops, parent_of_ranks)


@pytest.mark.long
@pytest.mark.parametrize(
    ("script", "words", "stops"),
    [
        (fits.fit, "shuffled finetune ema", [1, 9, None]),
        (fits.fit, "shuffled max-steps ema", [0, 5, None]),
        (trainings.train, "shuffled accumulate", [1, 7, None]),
    ],
)
def test_each_rank_gets_its_own_average_weights_and_loss_back(run, script, words, stops, parent_of_ranks):
    assert_exact_on(2, run, script, words, stops, parent_of_ranks)


def assert_exact_on(ranks, run, script, words, stops, parent_of_ranks):
    """An attempt on several ranks is dear, so it stops only at the `stops`."""

    def on_all_ranks(where, folder, stop=None):
        results = parent_of_ranks.submit(attempt_on, ranks, where, script, words, run.with_name(folder), stop).result()
        assert not any(isinstance(each, Exception) for each in results), results
        return results

    plain = on_all_ranks(None, "plain")
    new_run(run, log={"every_steps": 1})  # so that the ranks vote after each step
    assert on_all_ranks(run, "own", stops.pop(0)) == [STOPPED] * ranks
    while (results := on_all_ranks(run, "own", stops.pop(0))) == [STOPPED] * ranks:
        pass
    assert_equal(results, plain)
