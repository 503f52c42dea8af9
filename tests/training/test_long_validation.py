"""A validation that is cut short again and again still ends, with the results of one that was not."""

import dataclasses
import signal
import threading

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset
from torchmetrics import CatMetric, Metric, MetricCollection
from torchmetrics.classification import BinaryAUROC, BinaryPrecision, BinaryRecall

import launcher
from tests.support.ranks import train_on_ranks
from tests.support.runs import assert_same_bits, make_run, metrics
from tests.support.toy import Points, Toy
from tests.support.toy_kinds import Stream
from tests.support.training import named, notes


@dataclasses.dataclass
class Options:
    kind: type


class Scores(Metric):
    def __init__(self):
        super().__init__()
        self.options = Options(np.float32)
        self.signs = MetricCollection([BinaryPrecision(), BinaryRecall(), BinaryAUROC()])
        self.errors, self.batches = {"all": CatMetric()}, []  # the second is no metric's state

    def update(self, batch, output):
        self.signs.update(output.predictions.sigmoid(), (batch["y"] > 0).long())
        self.errors["all"].update(output.predictions.flatten())
        self.batches.append(len(batch["y"]))

    def compute(self):
        return {**self.signs.compute(), "median": self.errors["all"].compute().median(), "own": len(self.batches)}


class Limited(Toy):
    """With `pause`, each attempt has the time for three validation batches."""

    def __init__(self, params):
        super().__init__(params)
        self.clock = iter(range(1, 1000))

    def val_data(self):
        return {"points": Points(17, False), "stream": Stream(Points(13, False))}

    def evaluator(self, name):
        return Scores()

    def forward(self, batch):
        if self.params.pause and not self.training and next(self.clock) == 3:
            signal.raise_signal(signal.SIGTERM)
        return super().forward(batch)


def attempts_to_complete(run, ranks, limit=20):
    for number in range(1, limit + 1):
        try:
            if train_on_ranks(run, ranks) if ranks > 1 else launcher.Trainer(run)():
                return number
        except SystemExit as leaving:
            assert leaving.code == 75
    return None


def settings_for(job, **more):
    return {"job": named(job), "train.steps": 2, "validation": {"batch_size": 2, "trial_batches": 0}, **more}


@pytest.mark.parametrize(
    ("ranks", "parallel"),
    [(1, "ddp"), pytest.param(2, "ddp", marks=pytest.mark.slow), pytest.param(2, "fsdp", marks=pytest.mark.slow)],
)
def test_it_goes_on_where_it_stopped(run, tmp_path, ranks, parallel):
    settings = settings_for(Limited) | {"train.parallel": parallel}
    reference = make_run(tmp_path / "undisturbed", settings)
    assert attempts_to_complete(reference, ranks) == 1
    assert 2 < attempts_to_complete(make_run(run, settings | {"params.pause": 1e-6}), ranks) <= 6
    assert_same_bits(run, reference)
    assert sorted(path.name for path in (run / "previews").iterdir()) == [
        "val-points-errors.png",
        "val-stream-errors.png",
    ]
    assert not list((run / "checkpoints").glob("*.bookmark"))


class Collects(Limited):
    def __init__(self, params):
        super().__init__(params)
        self.seen = []

    def forward(self, batch):
        self.seen += batch["index"].tolist()
        return super().forward(batch)


class Counts(launcher.Callback):
    def on_validation_start(self):
        self.job.seen.clear()

    def on_validation_end(self, results):
        self.log("seen", len(self.job.seen))


class Carries(Collects):
    """Its later batches depend on its earlier ones in every way."""

    hidden = 0.0

    def __init__(self, params):
        super().__init__(params)
        self.noise = torch.Generator()
        self.register_buffer("calls", torch.zeros(()))

    def train(self, mode=True):
        self.hidden = 0.0
        return super().train(mode)

    def forward(self, batch):
        if not self.training:
            self.calls += 1
            self.hidden = 0.9 * self.hidden + batch["x"].mean()
            batch["x"] = batch["x"] + self.hidden + torch.randn(8, generator=self.noise) + self.calls / 10
        return super().forward(batch)


class Resets(Counts):
    def on_validation_start(self):
        super().on_validation_start()
        self.job.noise.manual_seed(0)
        self.job.calls.zero_()


def test_what_it_has_changed_in_the_job_comes_back(run, tmp_path):
    settings = settings_for(Carries, callbacks=[{"name": "ema"}, {"name": named(Resets)}])
    reference = make_run(tmp_path / "undisturbed", settings)
    assert attempts_to_complete(reference, 1) == 1
    assert attempts_to_complete(make_run(run, settings | {"params.pause": 1e-6}), 1) == 6
    assert metrics(run)[-1]["seen"] == 30
    for line in (ours := metrics(run)[-1], theirs := metrics(reference)[-1]):
        line.update((key, 0) for key in list(line) if key.startswith("speed/"))
    assert ours == theirs


class MakesALock(Limited):
    def forward(self, batch):
        self.lock = threading.Lock()
        return super().forward(batch)


class HasAnIterator(Limited):
    def evaluator(self, name):
        scores = Scores()
        scores.numbers = iter(range(100))
        return scores


class Unseeded(IterableDataset):
    def __iter__(self):
        dice = torch.Generator()
        dice.seed()
        return (Points(64, False)[index] for index in torch.randperm(64, generator=dice).tolist())


class Shuffles(Limited):
    def val_data(self):
        return {"stream": Unseeded()}


@pytest.mark.parametrize(
    ("job", "callbacks", "cause"),
    [
        (MakesALock, [], "job.lock is a lock"),
        (HasAnIterator, [], "the evaluator.numbers is a range_iterator"),
        (Shuffles, [], "val_data()['stream'] gives other items"),
    ],
)
def test_one_that_cannot_go_on_exactly_starts_over_and_says_why(run, job, callbacks, cause):
    make_run(run, settings_for(job, callbacks=callbacks) | {"params.pause": 1e-6})
    assert attempts_to_complete(run, 1, limit=2) is None
    assert f"starts over, as {cause}" in notes(run) and not list((run / "checkpoints").glob("*.bookmark"))
