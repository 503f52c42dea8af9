"""The promise holds when standbys take over. `STANDBYS=1 pytest tests/contract` gives them to every other run too."""

from dataclasses import replace

import pytest

from tests.contract.commands import attempts
from tests.contract.trials import EVERY_WAY, JOB, LOOP, Trial
from tests.support.runs import processes_of


def cases():
    for way in EVERY_WAY:
        yield pytest.param(way, marks=pytest.mark.long, id=f"{way}-three-ranks")
        yield pytest.param(way.on_gpus(), marks=[pytest.mark.long, pytest.mark.gpu], id=f"{way}-gpus")
    for way in (JOB, LOOP):
        yield pytest.param(replace(way, ranks=1), marks=pytest.mark.slow, id=str(way))


@pytest.mark.parametrize("way", list(cases()))
def test_standbys_take_over_after_a_fault_and_change_no_bit(way, oracles, tmp_path):
    trial = Trial(way, tmp_path)
    trial.variables["STANDBYS"] = 1
    trial.start("checkpoint.every_steps=7", faults="raise:0:forward:14")
    assert [reason for _, _, reason in attempts(trial.run)] == ["crashed", "completed"]
    finishers = {(trial.out / f"process-{rank}").read_text() for rank in range(way.ranks)}
    assert finishers == set((trial.out / "standbys").read_text().split())
    trial.assert_ends_as(oracles.plain(way))
    assert not processes_of(trial.run)
