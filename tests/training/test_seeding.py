"""Samples get the random numbers that the first release gave them, whichever generators a dataset uses."""

import random
from collections import Counter

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset, default_collate

from launcher import Job
from launcher.job.data.batches import Batches
from launcher.job.data.sampler import Request
from launcher.job.seeding import Use, mix, mix_each

SEED, BATCH, SAMPLES = 3, 8, 300


def restoring():
    state = random.getstate()
    value = random.random()
    random.setstate(state)
    return value


def seeding_itself(index):
    np.random.seed(index)
    return np.random.rand()


DRAWS = {
    "nothing": lambda index: 0.0,
    "torch": lambda index: torch.rand(()).item(),
    "numpy": lambda index: np.random.randn(),
    "random": lambda index: random.gauss(),
    "torch's seed": lambda index: np.random.default_rng(torch.initial_seed()).random(),
    "numpy's state": lambda index: float(np.random.get_state()[1][0]),
    "random, restored": lambda index: restoring(),
    "a seed of its own": seeding_itself,
    "late: numpy": lambda index: np.random.rand() if index % 150 == 149 else 0.0,
    "late: numpy's state": lambda index: float(np.random.get_state()[1][0]) if index > 200 else 0.0,
    "late: one, then the other": lambda index: random.random() if index > 200 and np.random.rand() < 0.5 else 0.0,
}


class Drawing(torch.utils.data.Dataset):
    def __init__(self, draw):
        self.draw, self.reads = draw, Counter()

    def __getitem__(self, index):
        self.reads[index] += 1
        return self.draw(index)


def load_all(dataset):
    batches = Batches(dataset, Job(None), SEED)
    requests = (Request(start, list(range(start, start + BATCH))) for start in range(0, SAMPLES, BATCH))
    return torch.cat([batches(request) for request in requests]).tolist()


def as_released(draw, index):
    seed = mix(SEED, Use.SAMPLE, index)
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed ^ 0x5BD1E995)
    random.seed(seed)
    return draw(index)


@pytest.mark.parametrize("name", DRAWS)
def test_each_sample_is_as_if_every_generator_had_been_seeded(name):
    samples = load_all(dataset := Drawing(DRAWS[name]))
    assert samples == [as_released(DRAWS[name], index) for index in range(len(samples))]
    read_again = [index for index, reads in dataset.reads.items() if reads > 1]
    assert 0 < len(read_again) <= 2 * BATCH if name.startswith("late") else not read_again


def test_a_generator_that_is_not_used_is_not_seeded_for_each_sample(monkeypatch):
    seeds = []
    monkeypatch.setattr(np.random, "seed", lambda seed, real=np.random.seed: seeds.append(seed) or real(seed))
    samples = load_all(Drawing(DRAWS["random"]))
    assert mix(SEED, Use.SAMPLE, len(samples) - 1) ^ 0x5BD1E995 not in seeds


@pytest.mark.parametrize("seed", [0, 7, 2**64 + 5])
@pytest.mark.parametrize("start", [0, 2**32 - 2, 2**53 + 1])
def test_seeds_that_are_mixed_together_are_the_same(seed, start):
    positions = range(start, start + 5)
    assert mix_each((seed, Use.SAMPLE), positions) == [mix(seed, Use.SAMPLE, position) for position in positions]


@pytest.mark.parametrize(
    "table",
    [
        torch.arange(9),
        torch.arange(54).view(9, 2, 3).bfloat16(),
        torch.arange(9) % 2 == 0,
        torch.arange(9).to(torch.uint16),
        torch.arange(18).view(9, 2).to(torch.uint32),
        torch.arange(108.0).view(9, 3, 2, 2).to(memory_format=torch.channels_last),
    ],
)
def test_a_tensor_dataset_gives_the_batch_that_a_loader_would(table):
    dataset, indices = TensorDataset(table, torch.arange(9.0)), [7, 0, 7, 3]
    batch = Batches(dataset, Job(None), SEED)(Request(0, indices))
    expected = default_collate([dataset[index] for index in indices])
    assert type(batch) is type(expected)
    torch.testing.assert_close(batch, expected, rtol=0, atol=0, check_stride=True)


def test_a_collate_that_is_assigned_is_called_and_draws_anew_for_each_batch():
    job = Job(None)
    job.collate = lambda samples: np.random.rand()
    batches = Batches(TensorDataset(torch.arange(SAMPLES)), job, SEED)
    draws = [batches(Request(start, list(range(BATCH)))) for start in range(0, SAMPLES, BATCH)]
    assert all(type(draw) is float for draw in draws) and len(set(draws)) == len(draws)
