"""train.order and train.drop_last."""

from collections import Counter

import numpy as np
import pytest

from launcher import UserError
from launcher.config.schema import Train
from launcher.job.data.sampler import order_of
from tests.support.extras import Line
from tests.support.runs import assert_same_bits
from tests.support.training import column, train, weights


class Keyed(Line):
    keys = (0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 3)

    def order_by(self, dataset):
        return self.keys


def epochs(order, keys, count, batch_size=4):
    job = Keyed(Keyed.Params())
    job.keys = keys
    draw = order_of(job, None, len(keys), Train(order=order, batch_size=batch_size))
    return np.array([draw(np.random.RandomState(epoch)) for epoch in range(count)])


def test_weights_and_classes_set_the_chances():
    weighted = Counter(epochs("weighted", [0, 1, 3], 2000).flat)
    assert [weighted[index] / 6000 for index in range(3)] == pytest.approx([0, 0.25, 0.75], abs=0.02)
    balanced = Counter(epochs("balanced", ["cat", "cat", "cat", "dog"], 2000).flat)
    assert [balanced[index] / 8000 for index in range(4)] == pytest.approx([1 / 6, 1 / 6, 1 / 6, 0.5], abs=0.02)


def test_batches_by_length_pad_little_and_change_with_the_epoch():
    lengths = np.random.RandomState(0).randint(1, 1000, 1003)
    first, second = epochs("by_length", lengths, 2)
    assert sorted(first) == list(range(1003)) and set(first[:4]) != set(second[:4])
    batches = lengths[first[:1000]].reshape(-1, 4)
    assert batches.max(1).sum() * 4 < 1.03 * batches.sum() and abs(np.corrcoef(batches[:, 0], range(250))[0, 1]) < 0.2


@pytest.mark.parametrize(("keys", "message"), [([1, -1], "at least 0"), ([0, 0], "not all 0"), ([[1], [2]], "shape")])
def test_bad_keys_are_named(keys, message):
    with pytest.raises(UserError, match=message):
        epochs("weighted", keys, 1)


def test_a_weighted_order_resumes_exactly(tmp_path):
    run = train(tmp_path / "stopped", Keyed, {"train.order": "weighted"}, stops=[2, 4])
    assert_same_bits(run, train(tmp_path / "straight", Keyed, {"train.order": "weighted"}))
    assert all(10 <= sample <= 11 for sample in column(run, "train/sample"))


@pytest.mark.parametrize("ranks", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_a_fixed_order_with_its_last_batch_kept_even_if_some_ranks_get_none_of_it(run, ranks):
    settings = {"train": {"order": "fixed", "drop_last": False, "steps": None, "epochs": 2}, "params.samples": 9}
    train(run, Line, settings, ranks, stops=[2])
    assert column(run, "train/sample") == pytest.approx([1.5, 5.5, 8] * 2)
    assert weights(run)["weight"].item() == pytest.approx(-0.1 * 2 * 15)
