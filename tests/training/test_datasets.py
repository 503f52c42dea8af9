"""A dataset gives the same samples with any number of workers, and through any stop."""

import argparse
import enum
import json
import os
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import Dataset, Subset, TensorDataset

import launcher
from launcher import Callback, UserError
from launcher.job.data import fingerprint
from launcher.runs.directory import Run
from launcher.runs.files import write_json
from tests.support.extras import Line
from tests.support.runs import EXTRAS, LINE, last_checkpoint, make_run
from tests.support.training import accept_changed_data, column, named, train


class Twelve(Dataset):
    def __len__(self):
        return 12


class LazyFile(Twelve):
    opener = None

    def __getitem__(self, index):
        self.opener = self.opener or os.getpid()
        return (float(self.opener != os.getpid()),)


class Lazy(Line):
    data = LazyFile()

    def train_data(self):
        return self.data

    def val_data(self):
        return {"one batch": Subset(self.data, [0])}

    def before_step(self):
        """A hook makes each epoch fork anew."""


def test_no_worker_inherits_a_file_that_another_process_opened(run):
    train(run, Lazy, {"train.workers": 2}, stops=[4])
    assert column(run, "train/sample") == [0] * 8


class Levels(Twelve):
    def __init__(self):
        self.level, self.transforms, self.table = 0, [argparse.Namespace(factor=1)], np.zeros(1)

    def __getitem__(self, index):
        return (float(self.level * self.transforms[0].factor + self.table[0]),)


class Curriculum(Line):
    def train_data(self):
        self.data = Levels()
        return Subset(self.data, range(12))

    def val_data(self):
        return {}

    def before_step(self):
        self.data.table[0] = 100 * self.progress.epoch  # in place
        if self.progress.step == 4:
            self.data.transforms[0].factor = 10


class NextLevel(Callback):
    def on_epoch_start(self):
        self.job.data.level = self.progress.epoch + 1


@pytest.mark.parametrize("workers", [0, 2])
def test_what_hooks_set_reaches_the_workers_and_outlives_a_stop(run, workers):
    train(run, Curriculum, {"train.workers": workers, "callbacks": [{"name": named(NextLevel)}]}, stops=[1, 5])
    assert column(run, "train/sample") == [1, 1, 1, 102, 120, 120, 230, 230]


LEVEL, PASSES, CACHE = 0, 0, {}


class Large(Twelve):
    """With a preallocated cache, which no checkpoint could hold."""

    def __init__(self):
        self.labels, self.pairs, self.files = np.zeros(10_000), [[index, 0] for index in range(2000)], [None] * 100

    def __getitem__(self, index):
        self.files[index] = self.files[index] or Path(str(index))
        CACHE[index] = index
        return (float(LEVEL + self.labels[-1] + self.pairs[-1][1]),)


class Relabelling(Line):
    class Params(Line.Params):
        at: list[int]

    def __init__(self, params):
        global LEVEL, PASSES
        super().__init__(params)
        LEVEL = PASSES = 0  # as in a new process
        CACHE.clear()
        self.data = Large()
        self.labels = self.data.labels

    def train_data(self):
        return self.data

    def forward(self, batch):
        global PASSES
        PASSES += 1
        output = super().forward(batch)
        output.metrics["passes"] = PASSES
        return output

    def after_step(self):
        global LEVEL
        LEVEL += self.progress.step == 1
        if self.progress.step in self.params.at:
            self.labels[-1] += 10
            self.data.pairs[-1][1] += 100


@pytest.mark.parametrize(("workers", "at"), [(0, [2, 5]), (1, [3, 6]), (1, [*range(9)])])
def test_changes_to_globals_and_inside_large_values_reach_the_next_batch_and_outlive_a_stop(run, workers, at):
    train(run, Relabelling, {"train.workers": workers, "params.at": at}, stops=[4, 5])
    expected = [(step > 0) + 110 * sum(0 < each <= step for each in at) for step in range(8)]
    assert column(run, "train/sample") == expected
    assert column(run, "train/passes") == [1, 2, 3, 7, 8, 9, 13, 14]  # a validation has 3, and the trial's do not count
    assert "CACHE" not in str(last_checkpoint(run)["attributes"])


def test_a_change_inside_a_large_value_that_workers_have_missed_is_refused(run):
    with pytest.raises(UserError, match=r"changed train_data\(\).labels.* in place inside an epoch"):
        train(run, Relabelling, {"train.workers": 1, "params.at": [2]})
    assert not Run(run).checkpoint_steps()


class Collating(Line):
    def __init__(self, params):
        super().__init__(params)
        self.length, self.collator = 0, argparse.Namespace(limit=0)
        self.inner = torch.nn.Module()
        self.inner.register_buffer("size", torch.zeros(()))
        self.calls, self.stages = 0, torch.nn.Sequential(torch.nn.Identity())

    def before_step(self):
        self.length = 100 * (self.progress.step >= 4)
        self.collator.limit = 1000 * (self.progress.step >= 5)
        self.calls += 1
        if self.progress.step == 2:
            self.stages[0] = torch.nn.Threshold(0.5, 0.5)
        self.inner.size.fill_(10 * (self.progress.step >= 7))

    def collate(self, samples):
        return [torch.tensor([self.length + padding(self) for _ in samples]), os.getpid()]

    def forward(self, batch):
        output = super().forward(batch)
        output.metrics["worker"] = batch[1]
        return output


def padding(job):
    return job.collator.limit + job.stages(job.inner.size).item() + job.progress.step


def test_collate_sees_the_job_as_it_is_at_that_step(run):
    train(run, Collating, {"train.workers": 1, "params.samples": 32})
    assert column(run, "train/sample") == [0, 1, 2.5, 3.5, 104.5, 1105.5, 1106.5, 1117]
    assert len(set(column(run, "train/worker"))) == 5  # what it does not read restarts none


DICE = np.random.default_rng()


class Noise(Twelve):
    def __init__(self):
        self.modern, self.legacy = np.random.default_rng(), np.random.RandomState()
        self.by_class = {label: [(f"{index}.png", label) for index in range(20)] for label in range(20)}
        self.nested = {"torch": torch.Generator(), "python": random.Random()}

    def __getitem__(self, index):
        draws = [self.modern.random(), self.legacy.rand(), self.nested["python"].random(), DICE.random()]
        return torch.tensor([*draws, torch.rand((), generator=self.nested["torch"])])


class Noisy(Line):
    def __init__(self, params):
        super().__init__(params)
        self.masks = None

    def train_data(self):
        return Noise()

    def collate(self, samples):
        self.masks = self.masks or np.random.default_rng(0)
        return torch.cat([samples[0], torch.tensor([self.masks.random()])])

    def forward(self, batch):
        return launcher.Output({"weight": self.weight * 1}, {f"draw{index}": each for index, each in enumerate(batch)})


def test_own_generators_draw_anew_for_each_sample_and_alike_in_any_process(tmp_path):
    alone = train(tmp_path / "alone", Noisy)
    shared = train(tmp_path / "workers", Noisy, {"train.workers": 2}, stops=[3])
    for key in (f"train/draw{index}" for index in range(6)):
        assert column(alone, key) == column(shared, key) and len(set(column(alone, key))) == 8


class Growing(Line):
    def train_data(self):
        self.data = Subset(super().train_data(), range(8))
        return self.data

    def val_data(self):
        return {}

    def after_step(self):
        self.data.indices = range(12)


def test_a_dataset_that_changes_its_length_is_refused(run):
    with pytest.raises(UserError, match="changed its length from 8 to 12"):
        train(run, Growing)


class FromFile(Line):
    class Params(Line.Params):
        data: Path

    def train_data(self):
        file = self.params.data / "numbers" if self.params.data.is_dir() else self.params.data
        return TensorDataset(torch.tensor([float(digit) for digit in file.read_text()]))


@pytest.mark.parametrize(
    ("named_path", "file", "contents", "problem"),
    [
        ("numbers", "numbers", "19345678", "numbers has other contents"),
        ("", "numbers", "19345678", "numbers has other contents"),
        ("", "numbers", "92345678", "other samples"),
        ("", "spare", None, "spare is missing"),
        ("", "numbers", "12345678", None),
        ("", "cache", "new", None),
    ],
)
def test_data_that_has_changed_stops_the_run_until_that_is_accepted(tmp_path, run, named_path, file, contents, problem):
    (folder := tmp_path / "data").mkdir()
    for name in ("numbers", "spare"):
        (folder / name).write_text("12345678")
    stop = [{"name": f"{EXTRAS}:StopAt", "steps": [2]}]
    settings = {"job": named(FromFile), "params.data": folder / named_path, "callbacks": stop}
    trainer = launcher.Trainer(make_run(run, settings, LINE))
    with pytest.raises(SystemExit):
        trainer()
    (folder / file).write_text(contents) if contents else (folder / file).unlink()
    if problem:
        with pytest.raises(UserError, match=f"{problem}.*train.accept_changed_data=true"):
            trainer()
    accept_changed_data(run) if problem else trainer()
    assert len(column(run, "train/loss")) == 8


class Shifted(Line):
    def train_data(self):
        return TensorDataset(torch.arange(12.0) + self.params.report)


def test_samples_may_differ_where_a_resume_has_changed_a_param(run):
    stop = [{"name": f"{EXTRAS}:StopAt", "steps": [2]}]
    trainer = launcher.Trainer(make_run(run, {"job": named(Shifted), "callbacks": stop}, LINE))
    with pytest.raises(SystemExit):
        trainer()
    write_json(run / "config.json", json.loads((run / "config.json").read_text()) | {"params": {"report": False}})
    trainer()
    assert len(column(run, "train/loss")) == 8


def test_a_large_file_with_a_new_time_and_a_new_match_of_a_pattern_count_as_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprint, "CHECKED_BYTES", 0)
    (tmp_path / "0.tar").write_text("first")
    job = FromFile(FromFile.Params(data=tmp_path / "*.tar"))
    before = {"samples": 0, "repeats": False} | fingerprint.describe_files(job, None, 0)
    for change, problem in ((tmp_path / "1.tar", "1.tar is new"), (tmp_path / "0.tar", "0.tar has been written again")):
        change.touch()
        os.utime(change, (1, 1))
        with pytest.raises(UserError, match=problem):
            fingerprint.compare_data(before | fingerprint.describe_files(job, before, 0), before, is_accepted=False)


def test_a_path_for_outputs_names_the_way(tmp_path):
    with pytest.raises(UserError, match=r"params.data: nothing is at .* type the param as str, or override check_data"):
        FromFile.check_data(FromFile.Params(data=tmp_path / "samples"))


class Stage(enum.StrEnum):
    LATE = "late"


class Cached(Twelve):
    def __init__(self):
        self.shard, self.rows = -1, None
        self.generator, self.negatives = np.random.default_rng(0), np.zeros(12)

    def __getitem__(self, index):
        if index // 6 != self.shard:
            self.shard, self.rows = index // 6, {row: float(row) for row in range(12) if row // 6 == index // 6}
        return (self.rows[index] + self.negatives[index],)


class Resampling(Line):
    def __init__(self, params):
        super().__init__(params)
        self.data, self.held_out = Cached(), Levels()

    def train_data(self):
        return self.data

    def val_data(self):
        return {"same": Subset(self.data, range(2)), "other": self.held_out}

    def before_step(self):
        if self.progress.step % 3 == 0:
            self.data.negatives = self.data.generator.random(12)
        if self.progress.step == 1:
            self.held_out.level, self.held_out.transforms[0].pairs = 5, {"a": [(1, 2)]}


@pytest.mark.parametrize("workers", [0, 2])
def test_a_resume_restores_what_hooks_have_drawn_and_set_but_no_cache(run, workers):
    train(run, Resampling, {"train.workers": workers, "train.order": "fixed"}, stops=[2, 4])
    generator = np.random.default_rng(0)
    expected = np.concatenate([np.arange(12) + generator.random(12) for _ in range(3)]).reshape(-1, 4).mean(1)
    assert column(run, "train/sample") == pytest.approx(expected[:8]) and column(run, "val/other/sample") == [5] * 3


class Staged(Curriculum):
    def before_step(self):
        if self.progress.step == 1:
            self.data.stage = Stage.LATE


class Restages(Callback):
    def on_train_start(self):
        if self.progress.step > 1:
            self.job.data.stage = Stage.LATE


def test_what_a_hook_has_set_and_no_checkpoint_holds_must_be_set_again(tmp_path):
    with pytest.raises(UserError, match=r"had set train_data\(\).dataset.stage.*leave_out=\[stage\]"):
        train(tmp_path / "lost", Staged, stops=[3])
    for name, settings in {"callbacks": [{"name": named(Restages)}], "checkpoint.leave_out": ["stage"]}.items():
        assert len(column(train(tmp_path / name, Staged, {name: settings}, stops=[3]), "train/loss")) == 8
