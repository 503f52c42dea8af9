"""Loops that are made from parts and stopped anywhere. Each ends with the bits of the same loop without a Session.

LOOPS=200 runs that many.
"""

import os
import random
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler, WeightedRandomSampler

from launcher import Session
from tests.session.loops import NoSession, assert_same, seeded
from tests.session.test_data import Episodes, Noisy, Stream, StreamWithState, draws, for_ever
from tests.support.attempts import STOPPED, attempt, attempt_on, new_run, term

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:This DataLoader will create")]

STEPS = 12


class Fixed(Dataset):
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return float(index)


ORDERS = {
    "in order": lambda data, rank: {"batch_size": 2},
    "shuffled": lambda data, rank: {"batch_size": 2, "shuffle": True},
    "own generator": lambda data, rank: {"batch_size": 3, "shuffle": True, "generator": seeded(rank)},
    "weighted": lambda data, rank: {"batch_size": 2, "sampler": WeightedRandomSampler(range(1, 11), 9)},
    "episodes": lambda data, rank: {"batch_sampler": Episodes()},
    "distributed": lambda data, rank: {"batch_size": 1, "sampler": DistributedSampler(data, 2, rank % 2)},
}


@dataclass
class Recipe:
    dataset: type
    order: str
    workers: int
    is_persistent: bool
    shape: str
    draws: bool
    accumulate: int
    ranks: int
    stops: list
    variables: str  # where the loop keeps its state

    @classmethod
    def of(cls, seed):
        choose = (chance := random.Random(seed)).choice
        dataset, workers = choose([Fixed, Noisy, Noisy, Noisy, Stream, StreamWithState]), choose([0, 0, 1, 2])
        return cls(
            dataset,
            order=choose([*ORDERS]) if dataset in (Fixed, Noisy) else "in order",
            workers=workers,
            is_persistent=choose([False, bool(workers)]),
            shape=choose(["epochs", "epochs", "endless", "next", "ahead"]),
            draws=choose([True, True, False]),
            accumulate=choose([1, 1, 2, 3]),
            ranks=choose([1, 1, 1, 1, 2, 3]),
            stops=[chance.randint(1, 6), chance.randint(7, STEPS)],  # an update follows step 6, so both are reached
            variables=choose(["given", "plain", "plain"]),
        )


def loop(recipe, stop_at=None, plain=False):
    rank = int(os.environ.get("RANK", 0))
    torch.manual_seed(0)
    model = network = nn.Sequential(nn.Linear(1, 4), nn.Dropout(0.3 * recipe.draws), nn.Linear(4, 1))
    if recipe.ranks > 1:
        dist.init_process_group("gloo")
        model = DistributedDataParallel(network)
    optimizer, notes = torch.optim.AdamW(model.parameters(), lr=0.01), {"seen": []}
    torch.manual_seed(rank), np.random.seed(rank), random.seed(rank)
    data = recipe.dataset()
    options = {"num_workers": recipe.workers, "persistent_workers": recipe.is_persistent}
    loader = DataLoader(data, **ORDERS[recipe.order](data, rank), **options)
    set_epoch = getattr(loader.sampler, "set_epoch", int)
    session = (NoSession if plain else Session)(
        model=model, optimizer=optimizer, notes=notes if recipe.variables == "given" else None
    )
    average, epoch = torch.ones(()), 0

    def train(batch):
        notes["seen"].append(batch.tolist())
        loss = model(batch.float()[:, None] + (draws() if recipe.draws else 0)).square().mean()
        (loss / average.lerp_(loss.detach(), 0.1).item()).backward()
        if len(notes["seen"]) % recipe.accumulate == 0:
            optimizer.step()
            optimizer.zero_grad()
        if len(notes["seen"]) == stop_at and rank == recipe.ranks - 1:
            term()

    if recipe.shape == "epochs":
        for epoch in session.epochs(7 if recipe.workers == 1 and isinstance(data, Stream) else 4):  # of two batches
            set_epoch(epoch)
            for batch in session.batches(loader):
                train(batch)
    elif recipe.shape == "endless":
        for _, batch in zip(session.steps(STEPS), for_ever(loader), strict=False):
            train(batch)
    elif recipe.shape == "ahead":
        batch = next(batches := for_ever(loader))
        for _ in session.steps(STEPS):
            train(batch)
            batch = next(batches)
    else:
        batches = iter(loader)
        for _ in session.steps(STEPS):
            if (batch := next(batches, None)) is None:
                set_epoch(epoch := epoch + 1)
                batch = next(batches := iter(loader))
            train(batch)
    return dict(network.state_dict()), notes["seen"], draws()


@pytest.mark.parametrize("seed", range(int(os.environ.get("LOOPS", 5))))
def test_a_loop_equals_the_same_without_a_session(run, seed):
    recipe = Recipe.of(seed)
    print(recipe)

    def on_all_ranks(where, **options):
        if recipe.ranks > 1:
            return attempt_on(recipe.ranks, where, loop, recipe, **options)
        return [attempt(where, loop, recipe, **options)]

    new_run(run, log={"every_steps": 1})  # so that the ranks vote after each step
    for stop in recipe.stops:
        assert on_all_ranks(run, stop_at=stop) == [STOPPED] * recipe.ranks
    for result, expected in zip(on_all_ranks(run), on_all_ranks(None, plain=True), strict=True):
        assert_same(result, expected)
