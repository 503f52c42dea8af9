"""A loop goes on in its data as if it had never stopped, and reads no finished batch again."""

import io
import itertools
import os
import random
import tarfile

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

from launcher import Session, UserError
from tests.session.loops import NoSession, seeded
from tests.support.attempts import STOPPED, attempt, attempt_on, new_run, term

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

READ = []  # in this process


def draws():
    return torch.rand(()).item() + np.random.rand() + random.random()


class Noisy(Dataset):
    """It draws from the global generators, from one of its own, and from one that it makes at its first use."""

    def __init__(self, size=10):
        self.size, self.own, self.late = size, np.random.default_rng(0), None

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        READ.append(index)
        self.late = self.late or random.Random(torch.initial_seed())
        return index + (draws() + self.own.random() + self.late.random()) / 5


class Stream(IterableDataset):
    """Its workers have parts of different lengths, and it counts its own passes."""

    def __init__(self):
        self.passes = 0

    def part(self):
        worker = get_worker_info()
        return random.Random(self.passes).sample(range(100), 3 + 4 * worker.id if worker else 9)

    def __iter__(self):
        self.passes += 1
        return (item + draws() / 3 for item in self.part())


class StreamWithState(Stream):
    position = 0

    def __iter__(self):
        for item in self.part()[self.position :]:
            READ.append(item)
            self.position += 1
            yield item + draws() / 3
        self.position, self.passes = 0, self.passes + 1

    def state_dict(self):
        return {"position": self.position, "passes": self.passes}

    def load_state_dict(self, state):
        vars(self).update(state)


class StreamWithLateState(StreamWithState):
    """Its state is one item behind."""

    def __iter__(self):
        for item in self.part()[self.position :]:
            yield item
            self.position += 1
        self.position, self.passes = 0, self.passes + 1


class Episodes:
    """A sampler that draws for each batch."""

    def __iter__(self):
        return (random.sample(range(10), 2) for _ in range(5))


class Wrapped:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return (batch * 2 for batch in self.loader)


def accelerated(loader, **options):
    from accelerate import PartialState
    from accelerate.data_loader import prepare_data_loader

    PartialState(cpu=True)
    return prepare_data_loader(loader, torch.device("cpu"), 1, 0, put_on_device=True, **options)


LASTING = {"num_workers": 2, "persistent_workers": True}
LOADERS = {
    "shuffled": lambda: DataLoader(Noisy(), 2, shuffle=True),
    "workers": lambda: DataLoader(Noisy(), 2, shuffle=True, num_workers=2),
    "persistent": lambda: DataLoader(Noisy(), 2, shuffle=True, generator=seeded(1), **LASTING),
    "drawing sampler": lambda: DataLoader(Noisy(), batch_sampler=Episodes(), num_workers=1),
    "stream": lambda: DataLoader(Stream(), 2),
    "persistent stream": lambda: DataLoader(Stream(), 2, **LASTING),
    "stream with state": lambda: DataLoader(StreamWithState(), 2),
    "workers with state": lambda: DataLoader(StreamWithState(), 2, **LASTING),
    "late state": lambda: DataLoader(StreamWithLateState(), 2),
    "wrapped": lambda: Wrapped(DataLoader(Noisy(), 2, shuffle=True, generator=seeded(1), **LASTING)),
    "prepared": lambda: accelerated(DataLoader(Noisy(), 2, shuffle=True)),
    "prepared, seedable": lambda: accelerated(DataLoader(Noisy(), 2, True, **LASTING), use_seedable_sampler=True),
    "dispatched": lambda: accelerated(DataLoader(Stream(), 2), dispatch_batches=True),
    "stateful": lambda: StatefulDataLoader(Noisy(), 2, shuffle=True),
    "stateful workers": lambda: StatefulDataLoader(Noisy(), 2, shuffle=True, **LASTING),
}


def for_ever(loader):
    for epoch in itertools.count():
        for holder in (getattr(loader, "sampler", None), getattr(loader, "dataset", None)):
            getattr(holder, "set_epoch", int)(epoch)
        yield from loader


AROUND = {
    "zip": lambda loader: loader,
    "endless": for_ever,
    "given": lambda loader: itertools.chain.from_iterable(itertools.repeat(loader)),
    "cycle": itertools.cycle,
    "islice": lambda loader: itertools.islice(loader, 4),
    "late islice": lambda loader: (batch for _ in range(9) for batch in itertools.islice(loader, 4)),
    "numbered": lambda loader: (batch + number for _ in range(9) for number, batch in enumerate(loader, 1)),
}


def script(make, shape, stop_at=None, plain=False, steps=13):
    """Returns all that it has seen and drawn."""
    torch.manual_seed(0), np.random.seed(0), random.seed(0)
    loader, notes = make(), {"seen": []}
    early = iter(loader) if shape == "early iterator" else None
    session = (NoSession if plain else Session)(notes=notes, loader=loader if shape == "given" else None)
    validation = DataLoader(Noisy(3), 2, num_workers=1, persistent_workers=True) if shape == "validating" else []

    def train(batch):
        notes["seen"].append([batch.tolist(), draws()])
        if len(notes["seen"]) % 3 == 0:
            notes["seen"][-1] += [each.tolist() for each in validation]
        if len(notes["seen"]) == stop_at:
            term()

    if shape in ("epochs", "validating", "short epochs", "enumerate"):
        for epoch in session.epochs(3):
            getattr(getattr(loader, "dataset", None), "set_epoch", int)(epoch)
            numbered = shape in ("short epochs", "enumerate")
            for each in session.batches(enumerate(loader) if numbered else loader):
                if shape == "short epochs" and each[0] == 3:
                    break
                train(each[1] + each[0] if numbered else each)
    elif shape in AROUND:
        batches = AROUND[shape](loader)
        for _, batch in zip(session.steps(steps), batches, strict=False):
            train(batch)
    elif shape == "skipping":
        for _, batch in zip(session.steps(steps), itertools.islice(for_ever(loader), session.step, None), strict=False):
            train(batch)
    elif shape == "ahead":
        batches = for_ever(loader)
        for _ in range(session.step):  # which does no harm before the loop
            next(batches)
        batch = next(batches)
        for _ in session.steps(steps):
            train(batch)
            batch = next(batches)
    elif shape == "a pass each step":
        for _ in session.steps(steps):
            batches = iter(loader)
            train(torch.cat(list(batches)))
    else:
        batches = iter(loader) if early is None else early
        for _ in session.steps(steps):
            try:
                batch = next(batches)
            except StopIteration:
                batches = iter(loader)
                batch = next(batches)
            train(batch)
    return notes["seen"]


def assert_goes_on(run, make, shape, stops):
    for stop in stops:
        assert attempt(run, script, make, shape, stop) == STOPPED
    seen, expected = attempt(run, script, make, shape), script(make, shape, plain=True)
    differing = [step for step, (one, other) in enumerate(itertools.zip_longest(seen, expected), 1) if one != other]
    assert not differing


@pytest.mark.parametrize("stops", [[7], pytest.param([1, 5, 6, 8, 9], marks=pytest.mark.long)], ids=["once", "often"])
@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.slow
def test_epochs(run, kind, stops):
    assert_goes_on(run, LOADERS[kind], "epochs", stops)


def sharded():
    return DataLoader(data := Noisy(), 2, sampler=DistributedSampler(data, 1, 0))


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (LOADERS["shuffled"], "zip"),
        (LOADERS["shuffled"], "early iterator"),
        (LOADERS["shuffled"], "enumerate"),
        (LOADERS["shuffled"], "validating"),
        (LOADERS["workers"], "early iterator"),
        (LOADERS["persistent"], "next"),
        (LOADERS["persistent"], "short epochs"),
        (LOADERS["persistent"], "a pass each step"),
        (LOADERS["stream"], "endless"),
        (LOADERS["prepared"], "endless"),
        (LOADERS["prepared"], "next"),
        (LOADERS["shuffled"], "numbered"),
        (LOADERS["stateful workers"], "given"),
        (lambda: StatefulDataLoader(Noisy(), 2, shuffle=True, num_workers=2), "given"),
        (sharded, "endless"),
        (sharded, "ahead"),
    ],
)
@pytest.mark.slow
def test_other_shapes_of_loop(run, make, shape):
    assert_goes_on(run, make, shape, [1, 3] if shape == "zip" else [2, 5, 7])


@pytest.mark.long
@pytest.mark.slow
def test_spawned_workers(run):
    def make():
        return DataLoader(Noisy(), 2, True, num_workers=1, persistent_workers=True, multiprocessing_context="spawn")

    assert_goes_on(run, make, "epochs", [7])


@pytest.mark.parametrize(
    ("kind", "shape", "reads"),
    [
        ("shuffled", "epochs", 14),
        ("shuffled", "enumerate", 14),
        ("shuffled", "endless", 10),
        ("prepared", "epochs", 14),
        ("stream with state", "epochs", 14),  # with the last batch, by which its state is checked
    ],
)
def test_no_finished_batch_is_read_again(run, kind, shape, reads):
    assert attempt(new_run(run, checkpoint={"leave_out": ["READ"]}), script, LOADERS[kind], shape, 8) == STOPPED
    READ.clear()
    attempt(run, script, LOADERS[kind], shape)
    assert len(READ) == reads


class Unseeded(IterableDataset):
    def __iter__(self):
        return (random.SystemRandom().random() for _ in range(10))


@pytest.mark.parametrize(
    ("before", "after", "shape", "message"),
    [
        (lambda: DataLoader(Unseeded()), None, "epochs", "from step 3: its batch 1 is not what it was.*seed all"),
        (lambda: DataLoader(Unseeded(), num_workers=1), None, "endless", "loader of Unseeded cannot go on"),
        (lambda: torch.arange(5), lambda: torch.tensor([0, 1, 7, 3, 4]), "epochs", "its batch 3 is not what it was"),
        (LOADERS["shuffled"], lambda: DataLoader(Noisy(), 5, True), "epochs", "batch size went from 2 to 5"),
        (LOADERS["shuffled"], lambda: DataLoader(Noisy(12), 2, True), "epochs", "samples went from 10 to 12"),
        (LOADERS["shuffled"], lambda: DataLoader(Noisy(12), 2, True), "next", r"now reads .*\(12 samples\)"),
        (LOADERS["shuffled"], None, "cycle", "itertools.cycle.*yield from loader"),
        (LOADERS["shuffled"], None, "islice", "itertools.islice would start anew"),
        (LOADERS["shuffled"], None, "late islice", "itertools.islice would start anew"),
        (LOADERS["shuffled"], None, "skipping", "took 4 batches.*skip none yourself"),
        (lambda: DataLoader(Noisy(), num_workers=1, in_order=False), None, "epochs", "in_order=False"),
    ],
)
@pytest.mark.slow
def test_what_cannot_go_on_stops_the_run(run, before, after, shape, message):
    assert attempt(run, script, before, shape, 3) == STOPPED
    with pytest.raises(UserError, match=message):
        attempt(run, script, after or before, shape)


class Endless:
    def __init__(self, loader):
        self.loader, self.epoch, self.batches = loader, 0, iter(loader)

    def __next__(self):
        if (batch := next(self.batches, None)) is None:
            self.epoch += 1
            self.loader.sampler.set_epoch(self.epoch)
            self.batches = iter(self.loader)
            batch = next(self.batches)
        return batch

    def __iter__(self):
        return self


def test_an_object_that_counts_the_epochs_goes_on(run):
    assert attempt(run, script, lambda: Endless(sharded()), "zip", 12, steps=20) == STOPPED
    seen = attempt(run, script, lambda: Endless(sharded()), "zip", steps=20)
    assert seen == script(lambda: Endless(sharded()), "zip", plain=True, steps=20)


def test_an_epoch_count_that_was_not_saved_stops_the_run(run):
    new_run(run, checkpoint={"leave_out": ["epoch"]})
    assert attempt(run, script, lambda: Endless(sharded()), "zip", 12, steps=20) == STOPPED
    with pytest.raises(UserError, match=r"sampler.set_epoch\(1\) follows epoch 2"):
        attempt(run, script, lambda: Endless(sharded()), "zip", steps=20)


def shares_out(ranks, batch_size, stop_at=None, is_distributed=True):
    session, seen = Session(), []
    sampler = DistributedSampler(range(24), ranks, int(os.environ.get("RANK", 0))) if is_distributed else None
    loader = DataLoader(range(24), batch_size, sampler=sampler)
    try:
        for epoch in session.epochs(2):
            getattr(sampler, "set_epoch", int)(epoch)
            for batch in session.batches(loader):
                seen += [(epoch, each) for each in batch.tolist()]
                if session.step + 1 == stop_at:
                    term()
    except SystemExit:
        pass
    return seen


@pytest.mark.slow
def test_other_ranks_share_out_the_rest_of_the_epoch(run):
    new_run(run, log={"every_steps": 1}, checkpoint={"leave_out": ["seen"]})
    seen = attempt_on(2, run, shares_out, 2, 3, stop_at=5) + attempt_on(3, run, shares_out, 3, 1, stop_at=7)
    seen += [attempt(run, shares_out, 1, 5, stop_at=8), attempt(run, shares_out, 1, 5)]
    assert sorted(itertools.chain(*seen)) == list(itertools.product(range(2), range(24)))


@pytest.mark.slow
def test_other_ranks_are_refused_where_the_rest_is_not_known(run):
    attempt_on(2, new_run(run, log={"every_steps": 1}), shares_out, 2, 3, stop_at=2, is_distributed=False)
    with pytest.raises(UserError, match=r"DistributedSampler.*Resume on 2 ranks"):
        attempt(run, shares_out, 1, 3, is_distributed=False)


def numbers(rows):
    return torch.tensor([row["x"] for row in rows])


@pytest.mark.long
@pytest.mark.parametrize("shape", ["epochs", "endless"])
@pytest.mark.parametrize("options", [{}, LASTING])
@pytest.mark.parametrize("kind", ["table", "stream", "shuffled stream"])
@pytest.mark.slow
def test_hugging_face_datasets(run, kind, options, shape):
    def make():
        from datasets import Dataset

        data = Dataset.from_dict({"x": range(10)})
        if kind == "table":
            data = data.with_transform(lambda rows: {"x": [each + draws() for each in rows["x"]]})
            return DataLoader(data, 2, True, collate_fn=numbers, **options)
        data = data.to_iterable_dataset(2)
        data = data.shuffle(seed=1, buffer_size=4) if kind == "shuffled stream" else data
        return DataLoader(data, 2, collate_fn=numbers, **options)

    assert_goes_on(run, make, shape, [2, 8])


@pytest.mark.long
@pytest.mark.parametrize("shape", ["epochs", "endless"])
@pytest.mark.parametrize("options", [{}, LASTING])
@pytest.mark.parametrize("kind", ["DataLoader", "WebLoader"])
@pytest.mark.slow
def test_webdataset(tmp_path, run, kind, options, shape):
    import webdataset

    shards = [str(tmp_path / f"{number}.tar") for number in range(4)]
    for number, shard in enumerate(shards):
        with tarfile.open(shard, "w") as archive:
            for sample in range(3 * number, 3 * number + 3):
                entry = tarfile.TarInfo(f"{sample}.cls")
                entry.size = len(text := str(sample).encode())
                archive.addfile(entry, io.BytesIO(text))

    def make():
        data = webdataset.WebDataset(shards, shardshuffle=4, detshuffle=True, seed=1)
        data = data.compose(webdataset.detshuffle(4, 2, seed=2)).decode().map(lambda sample: sample["cls"])
        if kind == "WebLoader":
            return webdataset.WebLoader(data, batch_size=2, **options)
        return DataLoader(data, 2, **options)

    assert_goes_on(run, make, shape, [2, 8])
