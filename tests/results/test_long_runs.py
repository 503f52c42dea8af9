"""What keeps a long run cheap. benchmarks/long_runs.py measures it."""

import os
import shutil
import tempfile
from itertools import islice
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import launcher
from launcher.config.schema import Train
from launcher.core.checkpoints import MappedCheckpoints
from launcher.job.data import sampler
from launcher.job.data.shuffle import ComputedShuffle
from launcher.job.seeding import Use, mix
from launcher.runs import logs, metrics
from launcher.runs.snapshot import SameSnapshots
from tests.support.results import finished
from tests.support.runs import EXTRAS, LINE, assert_resumes_exactly, make_run
from tests.support.training import column

values = st.dictionaries(st.sampled_from("abcd"), st.none() | st.floats(-1, 1), max_size=3)


@given(st.lists(values, max_size=30), st.integers(0, 31), st.sampled_from([b"", b'{"step": 9', b"\0\0\n"]))
def test_a_resume_keeps_the_earlier_lines_and_knows_their_latest_values(lines, first_step, torn):
    lines = [{"step": step, **line} for step, line in enumerate(lines)]
    kept = lines[:first_step]
    with tempfile.TemporaryDirectory() as folder, patch.object(metrics, "BLOCK_BYTES", 50):
        run = finished(Path(folder), lines)
        with run.metrics.open("ab") as file:
            file.write(torn)
        last, latest = metrics.drop_steps_from(run, first_step)
        assert run.metrics.read_bytes() == b"".join(map(metrics.as_line, kept))
    assert last == (kept[-1] if kept else {})
    assert latest == {name: value for line in kept for name, value in line.items() if name != "step"}


def test_a_resume_reads_only_the_end_and_mends_a_last_line_without_its_break(run, monkeypatch):
    run = finished(run, [{"step": 0, "once": 7}, *({"step": step, "loss": step} for step in range(1, 2000))])
    run.metrics.write_bytes(run.metrics.read_bytes().rstrip())
    monkeypatch.setattr(metrics, "BLOCK_BYTES", 500)
    with patch.object(metrics, "_parse", wraps=metrics._parse) as parse:
        assert metrics.drop_steps_from(run, 2000)[1] == {"once": 7, "loss": 1999}
    assert parse.call_count < 30 and run.metrics.read_bytes().endswith(b"1999}\n")


def test_a_log_comes_in_pieces_that_split_no_character(tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "PIECE_BYTES", 5)
    (tmp_path / "log").write_text("größer\n" * 9)
    pieces = list(logs.Tail(tmp_path / "log").pieces())
    assert "".join(pieces) == "größer\n" * 9 and max(map(len, pieces)) <= 5


def test_snapshots_of_the_same_code_are_checked_once(tmp_path):
    (first := tmp_path / "first").mkdir()
    for name in (".environment.json", "job.py"):
        (first / name).write_text("1")
    linked = shutil.copytree(first, tmp_path / "linked", copy_function=os.link)
    copied, edited = (shutil.copytree(first, tmp_path / name) for name in ("copied", "edited"))
    (edited / "job.py").write_text("2")
    assert list(map(SameSnapshots().first_like, [first, linked, copied, edited])) == [first, first, first, edited]


@given(st.integers(1, 3000), st.integers(0, 9))
def test_a_computed_shuffle_has_each_sample_once(samples, seed):
    order = ComputedShuffle(samples, np.random.RandomState(seed))
    assert sorted([*order[: samples // 3], *order[samples // 3 : samples + 5]]) == list(range(samples))


def test_a_billion_samples_are_well_mixed_and_always_in_the_same_order():
    def first(count):
        requests = islice(sampler.StepSampler(range(10**9), Train(batch_size=count), 0, 1), 1)
        return np.array(next(requests).indices)

    assert first(3).tolist() == [76887750, 225543044, 681893318]
    shares = first(20_000) / 1e9
    assert np.histogram(shares, 10, (0, 1))[0] == pytest.approx([2000] * 10, rel=0.08)
    assert abs(np.corrcoef(shares[1:], shares[:-1])[0, 1]) < 0.03


def test_only_new_runs_compute_their_shuffle(tmp_path, monkeypatch):
    settings = {"params.samples": 32}
    listed = np.random.RandomState(mix(0, Use.ORDER, 0)).permutation(32).reshape(8, 4).mean(1).tolist()
    stopped = make_run(tmp_path / "old", settings | {"callbacks": [{"name": f"{EXTRAS}:StopAt", "steps": [3]}]}, LINE)
    with pytest.raises(SystemExit):
        launcher.Trainer(stopped)()

    monkeypatch.setattr(sampler, "MOST_SAMPLES_LISTED", 10)
    launcher.Trainer(stopped)()
    assert column(stopped, "train/sample") == listed
    computed = column(assert_resumes_exactly(tmp_path, settings, LINE, steps=[3]), "train/sample")
    assert computed != listed and sum(computed) == sum(listed)


def test_a_checkpoint_is_mapped_until_it_is_restored_and_views_stay_views(tmp_path):
    def is_mapped(name):
        return str(tmp_path / name) in Path("/proc/self/maps").read_text()

    for name in ("kept.pt", "viewed.pt"):
        torch.save({"copied": torch.ones(4), "kept": torch.arange(4.0)}, tmp_path / name)
    mapped = MappedCheckpoints()
    kept, viewed = (mapped.load(tmp_path / name)["kept"] for name in ("kept.pt", "viewed.pt"))
    view = viewed[2:]
    assert is_mapped("kept.pt")
    mapped.release()
    viewed += 1
    assert not is_mapped("kept.pt") and kept.tolist() == [0, 1, 2, 3] and view.tolist() == [3, 4]
    assert torch.load(tmp_path / "viewed.pt")["kept"].tolist() == [0, 1, 2, 3]
