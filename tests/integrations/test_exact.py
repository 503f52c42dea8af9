"""Stopped after every step, a script ends as it does without launcher. FRAMEWORK_SEEDS sets how many are drawn."""

import os
import random

import pytest
from numpy.testing import assert_equal

from tests.integrations import fits, trainings
from tests.support.attempts import STOPPED, attempt, new_run

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def long(*scripts):
    return [pytest.param(words, marks=pytest.mark.long) for words in scripts]


def assert_exact(run, script, words):
    plain, stops = script(words, run.with_name("plain")), 0
    while (result := attempt(run, script, words, run.with_name("own"), stop=True)) == STOPPED:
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
        *long("shuffled lora", "workers accumulate", "persistent often"),
    ],
)
def test_the_trainer(run, words):
    assert_exact(run, trainings.train, words)


@pytest.mark.long
def test_files_of_steps_that_a_crash_has_undone_are_written_again_under_their_names(run):
    plain, folder = fits.fit("shuffled best", run.with_name("plain")), run.with_name("own")
    new_run(run, recovery={"checkpoints": False})
    for _ in range(5):
        assert attempt(run, fits.fit, "shuffled best", folder, stop=True) == STOPPED
    with pytest.raises(MemoryError):
        attempt(run, fits.fit, "shuffled best", folder, crash_at=10)
    assert attempt(run, fits.fit, "shuffled best", folder) == plain


@pytest.mark.long
@pytest.mark.parametrize("seed", range(int(os.environ.get("FRAMEWORK_SEEDS", 6))))
@pytest.mark.parametrize("parts", [fits, trainings], ids=["lightning", "trainer"])
def test_a_script_of_random_parts(run, parts, seed):
    draw = random.Random(seed)
    words = " ".join([draw.choice(parts.LOADERS), *draw.sample(parts.OTHERS, 3)])
    assert_exact(run, fits.fit if parts is fits else trainings.train, words)
