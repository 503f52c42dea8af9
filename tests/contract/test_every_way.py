"""What a run promises, whether it is a Job, a hand-written loop, Lightning or the Hugging Face Trainer."""

import zipfile
from dataclasses import replace

import pytest

import launcher
from tests.contract.commands import STOPPED, assert_same_bits, attempts, checkpoint_steps, curves, exported, notes
from tests.contract.programs.common import RATE, STEPS_PER_EPOCH
from tests.contract.trials import EVERY_WAY, LENGTH, Program, Trial

pytestmark = pytest.mark.slow

# Quick steps may share a vote, but a step that saves has one. So these signals stop the run where they come.
SETTINGS = ("checkpoint.every_steps=7", "log.every_steps=2")
SIGNALS = "term:{last}:forward:1 usr2:0:forward:7"


@pytest.fixture(scope="module", params=EVERY_WAY, ids=str)
def program(request):
    return request.param


def settings(program):
    return (*SETTINGS, f"checkpoint.best={program.validation_loss}")


def stop_twice(trial):
    signals = SIGNALS.format(last=trial.program.ranks - 1)
    trial.start(*settings(trial.program), faults=signals, code=STOPPED)
    trial.resume(faults=signals, code=STOPPED)
    delays = (0, 1) if trial.program.device == "cuda" else (0,)  # a host that runs ahead reads a vote a step later
    assert attempts(trial.run) in [[(0, 1 + late, "signal"), (1 + late, 7 + late, "signal")] for late in delays]
    return trial


@pytest.fixture(scope="module")
def stopped(program, oracles):
    """Stopped after its first step, and inside its second epoch."""
    return stop_twice(oracles.new_trial(program))


@pytest.fixture(scope="module")
def resumed(stopped, tmp_path_factory):
    trial = stopped.copy(tmp_path_factory.mktemp("resumed"))
    trial.resume("checkpoint.keep=1")
    return trial


@pytest.fixture(scope="module")
def undisturbed(program, oracles):
    trial = oracles.new_trial(program)
    trial.start(*settings(program))
    return trial


@pytest.fixture(scope="module")
def plain(program, oracles):
    return oracles.plain(program)


def learning_curves(run):
    """Without times."""
    ignored = ("_runtime", "_per_second")
    return [{key: value for key, value in line.items() if not key.endswith(ignored)} for line in curves(run)]


def test_saving_and_logging_change_no_bit(undisturbed, plain):
    undisturbed.assert_ends_as(plain)
    assert attempts(undisturbed.run) == [(0, LENGTH, "completed")]


def test_a_signal_to_one_rank_stops_all_and_a_resume_repeats_no_step_and_changes_no_bit(resumed, plain):
    resumed.assert_ends_as(plain)
    assert resumed.computed() == list(range(1, LENGTH + 1))
    status = launcher.status(resumed.run)
    assert (status["state"], status["step"], status["total_steps"]) == ("completed", LENGTH, LENGTH)
    assert not notes(resumed.run)


def test_the_curves_are_those_of_an_undisturbed_run(program, resumed, undisturbed):
    lines = learning_curves(resumed.run)
    assert [line["step"] for line in lines] == sorted({line["step"] for line in lines})
    assert [line["step"] for line in lines if program.validation_loss in line] == [5, 10, 15]
    assert lines == [pytest.approx(line, rel=1e-9) for line in learning_curves(undisturbed.run)]


def test_export_gives_the_last_weights_and_the_best_ones_outlive_stops_and_pruning(resumed, plain):
    assert checkpoint_steps(resumed.run) == [STEPS_PER_EPOCH, LENGTH]
    assert_same_bits(exported(resumed.run), plain.observed("final")["weights"])
    assert_same_bits(exported(resumed.run, "--best"), plain.observed(f"step-{STEPS_PER_EPOCH}")["weights"])


def flip_a_bit(checkpoint):
    with zipfile.ZipFile(checkpoint) as archive:
        tensor = max((archive.read(name) for name in archive.namelist() if "/data/" in name), key=len)
    data = bytearray(checkpoint.read_bytes())
    data[data.index(tensor) + len(tensor) // 2] ^= 1
    checkpoint.write_bytes(data)


def test_a_damaged_checkpoint_gives_way_to_the_one_before(stopped, plain, undisturbed, tmp_path):
    """That one is from between two epochs."""
    trial = stopped.copy(tmp_path)
    flip_a_bit(trial.run / "checkpoints" / "step-000000007.pt")
    trial.resume()
    assert attempts(trial.run)[-1] == (5, LENGTH, "completed") and "step 5" in notes(trial.run)
    trial.assert_ends_as(plain)
    assert learning_curves(trial.run) == [pytest.approx(line, rel=1e-9) for line in learning_curves(undisturbed.run)]


def test_a_new_rate_holds_from_the_saved_step_and_is_applied_once(program, stopped, oracles, tmp_path):
    trial = stopped.copy(tmp_path)
    trial.resume(f"optimizers.default.lr={RATE / 2}", faults="term:0:forward:8", code=STOPPED)
    trial.resume()
    trial.assert_ends_as(oracles.plain(program, HALVE_AFTER=7))


def test_a_lone_rank_that_is_killed_goes_on_from_a_recovery_checkpoint(program, oracles, tmp_path):
    trial = Trial(program := replace(program, ranks=1), tmp_path)
    trial.start(faults="dawdle:0:forward:1 dawdle:0:forward:2 kill-once-saved:0:forward:4")
    (_, _, reason), (start, _, _) = attempts(trial.run)
    assert reason == "killed" and start > 0 and trial.computed().count(1) == 1
    trial.assert_ends_as(oracles.plain(program))
    assert checkpoint_steps(trial.run) == [LENGTH]


@pytest.mark.gpu
@pytest.mark.parametrize("way", [*EVERY_WAY, Program("job.yaml train.parallel=fsdp")], ids=str)
def test_on_gpus_a_stop_changes_no_bit(way, oracles, tmp_path):
    trial = stop_twice(Trial(way := way.on_gpus(), tmp_path))
    trial.resume()
    trial.assert_ends_as(plain := oracles.plain(way))
    assert_same_bits(exported(trial.run), plain.observed("final")["weights"])
