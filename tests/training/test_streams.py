"""IterableDatasets: taken in order, or sharding themselves, with and without a position of their own."""

import json
import os
import random
from itertools import count
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset, get_worker_info

import launcher
from launcher import Output, UserError
from tests.support.extras import Line
from tests.support.ranks import train_on_ranks
from tests.support.runs import EXTRAS, LINE, assert_same_bits, last_checkpoint, make_run
from tests.support.training import accept_changed_data, column, named, notes, train, weights

slow = pytest.mark.slow


def place():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


class Plain(IterableDataset):
    def __iter__(self):
        return iter(range(14))


class Sized(Plain):
    def __len__(self):
        return 14


class Endless(IterableDataset):
    def __iter__(self):
        return (index + random.random() for index in count())


class Sharded(IterableDataset):
    """Of files with 9, 1, 3, 0, 2 and 2 items, so that ranks and workers run out at different times."""

    def __iter__(self):
        (rank, ranks), worker = place(), get_worker_info()
        files = [range(9), [9], range(10, 13), [], [13, 14], [15, 16]][rank::ranks]
        return (item for file in (files[worker.id :: worker.num_workers] if worker else files) for item in file)


class Seeking(IterableDataset):
    """It notes each item that it reads, and shifts them in each epoch by its own count."""

    def __init__(self, folder):
        self.next, self.epoch, self.reads = 0, 0, folder / "reads"

    def __iter__(self):
        while self.next < 80:
            self.next += 1
            with self.reads.open("a") as file:
                print(self.next - 1, file=file)
            yield self.next - 1 + 100 * self.epoch
        self.next, self.epoch = 0, self.epoch + 1

    def state_dict(self):
        return {"next": self.next, "epoch": self.epoch}

    def load_state_dict(self, state):
        self.next, self.epoch = state["next"], state["epoch"]


class Buffered(Seeking):
    """From its ninth item on it shuffles in a buffer, which its state leaves out."""

    def __init__(self, folder):
        super().__init__(folder)
        self.buffer, self.dice = [], random.Random(0)

    def __iter__(self):
        for item in super().__iter__():
            self.buffer.append(item)
            if item % 100 < 8 or len(self.buffer) > 9:
                yield self.buffer.pop(self.dice.randrange(len(self.buffer)))
        while self.buffer:
            yield self.buffer.pop()


class PartsLater(IterableDataset):
    def __iter__(self):
        return iter([*range(20), *range(20 + place()[0], 60, place()[1])])


class Paths(IterableDataset):
    def __iter__(self):
        return map(Path, map(str, range(place()[0], 16, place()[1])))


class Unseeded(IterableDataset):
    def __iter__(self):
        return iter(random.SystemRandom().sample(range(40), 40))


def hugging_face(folder, split=False, buffer=0):
    from datasets import load_dataset
    from datasets.distributed import split_dataset_by_node

    stream = load_dataset("json", data_files=sorted(map(str, folder.glob("*.jsonl"))), split="train", streaming=True)
    stream = stream.shuffle(seed=1, buffer_size=buffer) if buffer else stream
    return split_dataset_by_node(stream, *place()) if split else stream


def web_dataset(folder):
    import webdataset

    shards = sorted(map(str, folder.glob("*.tar")))
    stream = webdataset.WebDataset(shards, shardshuffle=False, nodesplitter=webdataset.split_by_node, empty_check=False)
    return stream.decode().map(lambda sample: {"n": sample["cls"]})


STREAMS = {
    **{kind.__name__: lambda folder, kind=kind: kind() for kind in (Plain, Sized, Endless, Sharded, Paths, Unseeded)},
    "Seeking": Seeking,
    "Buffered": Buffered,
    "PartsLater": lambda folder: PartsLater(),
    "datasets, mapped": lambda folder: hugging_face(folder).map(dict, batched=True, batch_size=10),
    "datasets": hugging_face,
    "datasets, split": lambda folder: hugging_face(folder, split=True),
    "datasets, shuffled": lambda folder: hugging_face(folder, buffer=5),
    "webdataset": web_dataset,
}


class Streaming(Line):
    class Params(Line.Params):
        stream: str
        folder: Path
        validates: bool = False
        val_stream: str | None = None

    def train_data(self):
        return STREAMS[self.params.stream](self.params.folder)

    def val_data(self):
        name = self.params.val_stream or self.params.stream
        return {"all": STREAMS[name](self.params.folder)} if self.params.validates else {}

    def collate(self, samples):
        return torch.tensor([float(each["n"] if isinstance(each, dict) else str(each)) for each in samples])

    def forward(self, batch):
        counts = {f"saw {item:g}": 1 for item in batch.tolist()}
        return Output(
            {"line": (self.weight * batch).mean()},
            {"sample": batch.mean(), "square": batch.square().mean()},
            counts=counts,
        )


def stream(folder, name, settings=(), **options):
    (folder / "files").mkdir(parents=True, exist_ok=True)
    settings = {"params.stream": name, "params.folder": folder / "files", **dict(settings)}
    return train(folder / "run", Streaming, settings, **options)


def seen(run):
    """The items of each step, over all ranks."""
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [sorted(int(key.split()[1].split("_")[0]) for key in line if "saw " in key) for line in lines]


@pytest.mark.parametrize(("ranks", "workers"), [(1, 0), (1, 2), pytest.param(3, 2, marks=slow)])
@pytest.mark.slow
def test_a_plain_stream_is_taken_in_order(tmp_path, ranks, workers):
    settings = {"train.workers": workers, "train.steps": None, "train.epochs": 2, "params.validates": True}
    run = stream(tmp_path, "Plain", settings | {"callbacks": [{"name": f"{EXTRAS}:Diary"}]}, ranks=ranks, stops=[2, 3])
    assert seen(run) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11]] * 2
    assert weights(run)["weight"].item() == pytest.approx(-0.1 * 2 * (1.5 + 5.5 + 9.5))
    assert column(run, "val/all/sample") == pytest.approx([6.5, 6.5]) and not notes(run)
    entries = [entry for entry in last_checkpoint(run)["callbacks"][0]["entries"] if "epoch" in entry]
    assert entries == ["epoch 0", "epoch end at 3", "epoch 1", "epoch end at 6"]


def test_a_length_lets_a_schedule_span_epochs_and_the_last_batch_can_be_kept(tmp_path):
    settings = {"train": {"steps": None, "epochs": 2, "drop_last": False}, "optimizers.default.schedule.name": "cosine"}
    run = stream(tmp_path / "sized", "Sized", settings)
    assert seen(run)[2:5] == [[8, 9, 10, 11], [12, 13], [0, 1, 2, 3]] and launcher.status(run)["total_steps"] == 8
    with pytest.raises(UserError, match=r"cosine needs the run's length. Set train.steps"):
        stream(tmp_path / "unsized", "Plain", settings)


def test_an_endless_random_stream_resumes_exactly_with_or_without_a_worker(tmp_path):
    settings = {"log.every_steps": 8}
    stopped = stream(tmp_path / "stopped", "Endless", settings | {"train.workers": 1}, stops=[3, 5])
    assert_same_bits(stopped, stream(tmp_path / "straight", "Endless", settings))


@pytest.mark.parametrize(("ranks", "workers"), [(1, 2), pytest.param(3, 0, marks=slow), pytest.param(2, 2, marks=slow)])
@pytest.mark.slow
def test_a_sharded_stream_gives_each_sample_once_though_ranks_run_out(tmp_path, ranks, workers):
    settings = {"train": {"workers": workers, "steps": None, "epochs": 1}, "params.validates": True}
    run = stream(tmp_path / "stopped", "Sharded", settings, ranks=ranks, stops=[1, 4])
    steps = seen(run)
    assert sorted(item for step in steps for item in step) == list(range(17))
    assert weights(run)["weight"].item() == pytest.approx(-0.1 * sum(sum(step) / len(step) for step in steps))
    assert column(run, "val/all/sample") == [pytest.approx(8)] and not notes(run)
    assert steps == seen(stream(tmp_path / "straight", "Sharded", settings, ranks=ranks))


@slow
def test_a_sharded_stream_on_other_ranks_is_refused_until_its_epoch_may_start_over(tmp_path, run):
    settings = {"params": {"stream": "Sharded", "folder": tmp_path}, "job": named(Streaming)}
    train_on_ranks(make_run(run, settings | {"callbacks": [{"name": f"{EXTRAS}:StopAt", "steps": [2]}]}, LINE), 2)
    with pytest.raises(UserError, match="by 2 ranks with 1 readers each"):
        launcher.Trainer(run)()
    assert seen(accept_changed_data(run))[2] == [0, 1, 2, 3]


def test_a_stream_with_a_position_is_not_read_again(tmp_path):
    run = stream(tmp_path, "Seeking", {"train.steps": 22}, stops=[18, 20])
    assert [step[0] for step in seen(run)] == [*range(0, 80, 4), 100, 104]
    reads = (tmp_path / "files" / "reads").read_text().split()
    assert reads.count("60") == 1 and not notes(run)


def test_a_state_that_loses_items_gives_way_to_reading_again(tmp_path):
    settings = {"train.steps": 28}
    stopped = stream(tmp_path / "stopped", "Buffered", settings, stops=[2, 5, 20, 26])
    assert seen(stopped) == seen(stream(tmp_path / "straight", "Buffered", settings))


def test_a_stream_that_gives_other_items_stops_the_run_until_that_is_accepted(tmp_path):
    with pytest.raises(UserError, match=r"gives other items than it did.*train.accept_changed_data=true"):
        stream(tmp_path, "Unseeded", stops=[2])
    assert "a resume will stop" in notes(tmp_path / "run") and len(seen(accept_changed_data(tmp_path / "run"))) == 8


@slow
def test_a_stream_that_shards_itself_only_later_is_refused(tmp_path):
    with pytest.raises(RuntimeError, match=r"UserError: train_data.. was taken to have the same items on all ranks"):
        stream(tmp_path, "PartsLater", ranks=2)


@slow
def test_ranks_are_told_apart_by_items_of_any_class_and_in_a_validation_too(tmp_path):
    settings = {"params.validates": True, "params.val_stream": "PartsLater", "validation.trial_batches": 0}
    with pytest.raises(RuntimeError, match=r"UserError: val_data.*was taken to have the same items on all ranks"):
        stream(tmp_path, "Paths", settings, ranks=2)
    assert seen(tmp_path / "run")[:2] == [[0, 1, 2, 3], [4, 5, 6, 7]]


class Shifting(Streaming):
    shift = 0

    def before_step(self):
        self.shift = 100 * (self.progress.step // 2)

    def collate(self, samples):
        return super().collate(samples) + self.shift


@pytest.mark.parametrize("workers", [0, 1])
def test_collate_sees_the_job_as_it_is_at_that_step(tmp_path, run, workers):
    train(run, Shifting, {"params": {"stream": "Plain", "folder": tmp_path}, "train.workers": workers})
    assert [step[0] for step in seen(run)] == [0, 4, 108, 100, 204, 208, 300, 304]


@slow
def test_on_several_ranks_it_is_refused_as_its_sharding_cannot_be_told(tmp_path):
    with pytest.raises(RuntimeError, match=r"UserError.*Seed its shuffling.*is_sharded = True"):
        stream(tmp_path, "Unseeded", ranks=2)


def write_files(folder):
    import webdataset

    folder.mkdir(parents=True)
    for name, items in (("a", range(21)), ("b", range(21, 24)), ("c", range(24, 43)), ("d", range(43, 45))):
        (folder / f"{name}.jsonl").write_text("".join(f'{{"n": {item}}}\n' for item in items))
        with webdataset.TarWriter(os.fspath(folder / f"{name}.tar")) as shard:
            for item in items:
                shard.write({"__key__": str(item), "cls": item})


@slow
@pytest.mark.parametrize(
    ("name", "ranks", "workers"),
    [
        ("datasets", 1, 2),
        ("datasets, split", 2, 0),
        ("datasets, shuffled", 1, 0),
        ("datasets, mapped", 1, 0),
        ("webdataset", 2, 2),
    ],
)
def test_real_streams_give_each_sample_once_an_epoch_through_stops(tmp_path, monkeypatch, name, ranks, workers):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    write_files(tmp_path / "files")
    settings = {"train": {"workers": workers, "steps": None, "epochs": 2, "drop_last": False}, "params.validates": True}
    run = stream(tmp_path, name, settings, ranks=ranks, stops=[3] if ranks > 1 else [3, 7, 17])
    assert sorted(item for step in seen(run) for item in step) == sorted([*range(45)] * 2)
    assert column(run, "val/all/sample") == [pytest.approx(22)] * 2 and not notes(run)
