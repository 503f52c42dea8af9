"""Loops that take their batches from iterators and generators. Each ends as it does without a Session."""

import csv
import heapq
import itertools
import queue
import random
import threading
import time
from types import ModuleType

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader
from tqdm import tqdm

import launcher
from launcher import UserError
from tests.session.test_variables import crash, run_loop
from tests.support.attempts import STOPPED, attempt, new_run, term

pytestmark = pytest.mark.slow

STEPS = 8
DATA = torch.arange(12.0).view(6, 2) / 10


def shuffled_by_torch():
    while True:
        order = torch.randperm(len(DATA))
        for start in range(0, len(DATA), 2):
            yield DATA[order[start : start + 2]]


def one_epoch(order):
    random.shuffle(order)
    for index in order:
        yield DATA[index]


def in_epochs():
    for epoch in itertools.count():
        for number, row in enumerate(DATA[:3]):
            yield row * (epoch + number)


def through_another():
    order = [0, 1, 2]
    while True:
        yield from one_epoch(order)


def with_its_own_generator(position=0):
    generator = np.random.default_rng(0)
    while True:
        yield DATA[position % 6] * generator.random()
        position += 1
        yield DATA[0]


def at_random():
    while True:
        rows = torch.randint(6, (2,))
        yield DATA[rows]


def from_step(step):
    while True:
        yield DATA[step % 6]
        step += 1


SOURCES = {
    "shuffled by torch": lambda session: shuffled_by_torch(),
    "in epochs": lambda session: in_epochs(),
    "through another": lambda session: through_another(),
    "with its own generator": lambda session: with_its_own_generator(),
    "at random": lambda session: at_random(),
    "placed by the script": lambda session: from_step(session.step),
    "list": lambda session: iter([*DATA, *DATA]),
    "cycle": lambda session: itertools.cycle(DATA[:3]),
    "expression": lambda session: (DATA[each % 6] * each for each in range(100)),
    "map": lambda session: map(torch.mul, shuffled_by_torch(), itertools.count(1)),
    "chain": lambda session: itertools.chain(DATA, itertools.repeat(DATA[0])),
}


def with_next(source):
    def loop(script):
        batches = {"train": source(script.session)}
        for _ in script.session.steps(STEPS):
            script.update(next(batches["train"]))

    return loop


def with_zip(source):
    def loop(script):
        for _, batch in zip(script.session.steps(STEPS), source(script.session), strict=False):
            script.update(batch)

    return loop


def beside_epochs(source):
    def loop(script):
        extra = source(script.session)
        for _ in script.session.epochs(2):
            for row in script.session.batches(DATA[:4] + next(extra)):
                script.update(row + next(extra))

    return loop


def renewed(script):
    batches = one_epoch([0, 1, 2])
    for _ in script.session.steps(STEPS):
        if (batch := next(batches, None)) is None:
            batch = next(batches := one_epoch([3, 4, 5]))
        script.update(batch)


def counting_outside(script):
    for epoch in script.session.epochs(2):
        for index, row in enumerate(tqdm(script.session.batches(DATA[:4]), disable=True), start=4 * epoch):
            script.update(row * index)


def counting_steps(script):
    numbers, steps = range(script.session.step, STEPS), tqdm(script.session.steps(STEPS), disable=True)
    for index, _, row in itertools.islice(zip(numbers, steps, [*DATA, *DATA], strict=False), None):
        script.update(row * index)


def counting_by_itself(script):
    for index, _ in enumerate(script.session.steps(STEPS), start=script.session.step):
        script.update(DATA[0] * index)


class Warmup:
    calls = 0

    def refresh(self):
        """A name that launcher uses too."""


def counter():
    total = 0

    def count():
        nonlocal total
        return (total := total + 1)

    return count


def in_a_class_and_a_closure(script):
    global count
    Warmup.calls, count = 0, counter()
    for _ in script.session.steps(STEPS):
        Warmup.calls += 1
        script.update(scale=Warmup.calls / 3 + count() / 7)


LOOPS = {name: with_next(source) for name, source in SOURCES.items()}
LOOPS |= {f"zip, {name}": with_zip(SOURCES[name]) for name in ("list", "shuffled by torch")}
LOOPS |= {"beside epochs": beside_epochs(SOURCES["through another"]), "renewed": renewed}
LOOPS |= {
    each.__name__: each for each in (in_a_class_and_a_closure, counting_outside, counting_steps, counting_by_itself)
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_ends_as_without_a_session(run, name):
    for step, interrupt in [(0, term), (3, crash), (4, term), (6, term)]:
        assert attempt(run, run_loop, LOOPS[name], step, interrupt) == STOPPED
    assert attempt(run, run_loop, LOOPS[name]) == run_loop(LOOPS[name], plain=True)


def over_a_drawn_tuple():
    while True:
        yield from DATA[torch.randperm(6)].split(2)


def over_a_file():
    with open(__file__) as lines:
        for line in lines:
            yield DATA[0] * len(line)


def over_a_librarys():
    return map(DATA[0].mul, map(len, heapq.merge(csv.reader(["a,b"] * STEPS))))


def for_ever(loader):
    while True:
        yield from loader


def with_noise(loader, drawing):
    for batch in for_ever(loader):
        yield batch + drawing.random()


def mixed(loader):
    last = 0
    for batch in for_ever(loader):
        yield batch + last
        last = batch


def packed(source):
    values = []
    for batch in for_ever(source):
        values += batch.flatten().tolist()[1:]
        while len(values) > 1:
            yield torch.tensor([values.pop(0), values.pop(0)])


def in_rows(loader):
    for batch in for_ever(loader):
        yield from batch


def in_turns(loader):
    passes = [for_ever(loader), for_ever(DataLoader(DATA, 3))]
    for turn in itertools.count():
        yield next(passes[turn % 2])


def by_shards(loader):
    while True:
        for shard in random.sample(range(100), 100):
            for batch in loader:
                yield batch * shard / 100


class Counted(IterableDataset):
    done = 0

    def __iter__(self):
        while True:
            self.done += 1
            yield DATA[self.done % 3 :][:2]

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


KEEPING_STATE = {each.__name__: each for each in (mixed, packed, in_rows, in_turns, by_shards)} | {
    "its own random numbers": lambda loader: with_noise(loader, random.Random(0)),
    "over a stateful stream": lambda loader: packed(Counted()),
    "a count": lambda loader: map(torch.mul, for_ever(loader), itertools.count()),
    "sums": lambda loader: itertools.accumulate(for_ever(loader)),
}


@pytest.mark.parametrize(("name", "stop"), [*zip(KEEPING_STATE, itertools.repeat(4)), ("mixed", 0), ("mixed", 3)])
def test_what_keeps_state_between_a_loaders_batches_is_named_and_can_be_left_out(tmp_path, name, stop):
    loop = with_next(lambda session: KEEPING_STATE[name](DataLoader(DATA, 2)))
    attempt(run := tmp_path / "refused", run_loop, loop, stop)
    with pytest.raises(UserError, match=r"batches\.train keeps something of its own.*leave_out=\[train\]"):
        attempt(run, run_loop, loop)
    attempt(run := new_run(tmp_path / "accepted", checkpoint={"leave_out": ["train"]}), run_loop, loop, stop)
    assert attempt(run, run_loop, loop) != STOPPED


def test_so_is_one_that_an_epoch_makes_beside_its_batches(run):
    def loop(script):
        for _ in script.session.epochs(2):
            rows = in_rows(DataLoader(DATA, 2))
            for row in script.session.batches(DATA[:4]):
                script.update(row + next(rows))

    attempt(run, run_loop, loop, 6)
    with pytest.raises(UserError, match="rows keeps something of its own"):
        attempt(run, run_loop, loop)


@pytest.mark.parametrize(
    ("is_given", "stops", "words"), [(True, (1, 2, 3), "keeps something of its own"), (False, (1,), "reads a Stateful")]
)
def test_a_stateful_loader_must_be_given_and_its_epochs_not_be_counted_outside(run, is_given, stops, words):
    def epochs_of(loader):
        for epoch in itertools.count():
            loader.sampler.set_epoch(epoch)
            yield from loader

    def script(stop=None):
        batches = epochs_of(loader := StatefulDataLoader(DATA, 2, sampler=DistributedSampler(DATA, 1, 0)))
        for step in launcher.Session(loader=loader if is_given else None).steps(STEPS):
            next(batches)
            if step == stop:
                term()

    assert {attempt(run, script, stop) for stop in stops} == {STOPPED}
    with pytest.raises(UserError, match=f"batches {words}"):
        attempt(run, script)


def test_it_may_count_and_time_epochs_use_the_loops_objects_and_keep_anything_inside_batches(tmp_path):
    def passing_on(loader, drawing):
        for epoch in itertools.count():
            start = time.time()
            for index, batch in enumerate(loader):
                yield batch * epoch + index + drawing.random()
            print(time.time() - start)

    def relayed(source):
        batches = map(torch.neg, source)
        yield from batches

    def beside_steps(script):
        drawing = random.Random(0)
        batches = map(torch.sin, relayed(relayed(passing_on(DataLoader(DATA, 2), drawing))))
        for _ in script.session.steps(STEPS):
            script.update(next(batches))

    def in_batches(script):
        for _ in script.session.epochs(1):
            batches = mixed(DataLoader(DATA, 2))
            for batch in script.session.batches(itertools.islice(batches, STEPS)):
                script.update(batch)
            batches.close()

    for loop in (beside_steps, in_batches):
        for stop in (1, 2, 4, 6):
            assert attempt(tmp_path / loop.__name__, run_loop, loop, stop) == STOPPED
        assert attempt(tmp_path / loop.__name__, run_loop, loop) == run_loop(loop, plain=True)


class Prefetcher:
    def __init__(self, batches):
        self.queue = queue.Queue(2)
        threading.Thread(target=lambda: [*map(self.queue.put, itertools.chain(batches, [None]))], daemon=True).start()

    def __iter__(self):
        return self

    def __next__(self):
        if (batch := self.queue.get()) is None:
            raise StopIteration
        return batch


@pytest.mark.parametrize("begin", [lambda loader: loader, iter], ids=["by the thread", "by the loop"])
def test_a_loader_that_a_thread_reads_is_refused_beside_steps_and_read_again_in_batches(tmp_path, begin):
    def prefetched(session):
        return Prefetcher(begin(DataLoader(DATA.repeat(2, 1), generator=torch.Generator())))

    class Epoch:
        def __iter__(self):
            return prefetched(None)

    def in_batches(script):
        for _ in script.session.epochs(1):
            for batch in script.session.batches(Epoch()):
                script.update(batch)

    attempt(run := tmp_path / "refused", run_loop, loop := with_next(prefetched), 4)
    with pytest.raises(UserError, match=r"Another thread reads a DataLoader.*leave_out=\[threads\]"):
        attempt(run, run_loop, loop)
    attempt(run := new_run(tmp_path / "accepted", checkpoint={"leave_out": ["threads"]}), run_loop, loop, 4)
    assert attempt(run, run_loop, loop) != STOPPED
    assert attempt(tmp_path / "in batches", run_loop, in_batches, 4) == STOPPED
    assert attempt(tmp_path / "in batches", run_loop, in_batches) == run_loop(in_batches, plain=True)


@pytest.mark.parametrize("source", [over_a_drawn_tuple, over_a_file, over_a_librarys])
def test_one_that_cannot_be_brought_back_is_named_and_can_be_left_out(tmp_path, source):
    loop = with_next(lambda session: source())
    attempt(run := tmp_path / "refused", run_loop, loop, 4)
    with pytest.raises(UserError, match=r"batches\.train is an iterator that cannot .*leave_out=\[train\]"):
        attempt(run, run_loop, loop)
    attempt(run := new_run(tmp_path / "accepted", checkpoint={"leave_out": ["train"]}), run_loop, loop, 4)
    assert attempt(run, run_loop, loop) != STOPPED


@pytest.mark.parametrize(
    "wrap", [lambda items: itertools.islice(items, 3), lambda items: zip(range(3), items, strict=False)]
)
def test_a_limit_around_the_batches_is_refused(run, wrap):
    def loop(script):
        for _ in script.session.epochs(2):
            for _ in wrap(script.session.batches(DATA)):
                script.update()

    attempt(run, run_loop, loop, 1)
    with pytest.raises(UserError, match=r"around session.batches\(\) would count from the start again. Use enumerate"):
        attempt(run, run_loop, loop)

    def mended(script):
        for _ in script.session.epochs(2):
            for index, _ in enumerate(script.session.batches(DATA)):
                if index == 3:
                    break
                script.update()

    assert attempt(run, run_loop, mended) == run_loop(mended, plain=True)


def test_a_module_called_model_does_not_hide_the_model(run, tmp_path, monkeypatch):
    monkeypatch.setitem(globals(), "model", module := ModuleType("model"))
    vars(module).update(__file__=str(tmp_path / "model.py"), WIDTH=3)

    def loop(script):
        script.model.scale = 1.0
        for _ in script.session.steps(STEPS):
            script.model.scale *= 0.9
            script.update(scale=script.model.scale)

    attempt(run, run_loop, loop, 2)
    assert attempt(run, run_loop, loop) == run_loop(loop, plain=True)
    assert launcher.status(run)["kept"] == ["model.scale"]
