"""A name that a user's module has for its own ends is no hook of a Job."""

import pytest

from tests.contract.commands import command, exported
from tests.contract.trials import PROGRAMS

pytestmark = pytest.mark.slow

ONE_STEP = ("train.steps=1", "train.batch_size=2", "optimizers.default={name: sgd, lr: 1, schedule: {name: constant}}")
SHARDED = ("--procs", 2, "train.parallel=fsdp")
RECOMPUTED = "train.checkpoint_activations=true"


@pytest.mark.parametrize(
    ("job", "settings", "weights"),
    [
        ("OwnBlocks", (), {"head.weight": -1, "blocks.0.weight": 1}),
        ("OwnSequence", (*SHARDED, RECOMPUTED), {"head.weight": -1, "blocks.0.weight": 1}),
        ("OwnNumberOfBlocks", SHARDED, {"head.weight": 1}),
        ("OwnInit", (), {"head.weight": 4}),
        ("OwnInitWithAnArgument", (), {"head.weight": 4}),
        ("AppliesItsOwnInit", (), {"head.weight": 4}),
        ("Hooks", (*SHARDED, RECOMPUTED), {"head.weight": -1, "inner.weight": 1}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_it_starts_from_the_weights_that_it_means_and_trains_them(job, settings, weights, run, tmp_path):
    (tmp_path / "names.py").write_text((PROGRAMS / "names.py").read_text())
    (tmp_path / "job.yaml").write_text(f"job: names.py:{job}")
    command("submit", "job.yaml", *ONE_STEP, *settings, "--local", "--run-dir", run, cwd=tmp_path)
    assert {name: value.item() for name, value in exported(run).items()} == weights
