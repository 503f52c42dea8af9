"""Sample order, transfer, checkpoint files and weights."""

import builtins
import collections
import os
import shutil
import socket
import sys
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import launcher
from launcher import UserError
from launcher.config.schema import Config, Resources, Train
from launcher.config.section import leaves
from launcher.core import checkpoints
from launcher.core.placement import Placement
from launcher.core.registry import Scope, State
from launcher.core.world import listen
from launcher.job.data.loading import moved
from launcher.job.data.sampler import StepSampler
from launcher.job.seeding import mix
from launcher.job.validation.evaluator import flatten
from launcher.job.weights.export import export_weights
from launcher.job.weights.init_from import initialise
from launcher.job.world import choose_device
from tests.support.attempts import lone_rank
from tests.support.runs import LINE, last_checkpoint, make_run, train_here


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return train_here(tmp_path_factory.mktemp("trained") / "run", {"params.width": 4})


def samples_by_position(batch, ranks, micro, start):
    found = {}
    for rank in range(ranks):
        sampler = StepSampler(range(37), Train(batch_size=batch, micro_batch_size=micro, seed=5), rank, ranks)
        sampler.start_step, sampler.stop_step = start, 20
        for position, indices in sampler:
            assert not found.keys() & range(position, position + len(indices))
            found |= dict(enumerate(indices, position))
    return found


@given(st.integers(1, 9), st.integers(0, 9), st.none() | st.integers(1, 4), st.integers(0, 19))
def test_steps_see_the_same_samples_on_any_ranks_from_any_start(ranks, extra, micro, start):
    batch = ranks + extra
    whole = samples_by_position(batch, 1, None, 0)
    assert samples_by_position(batch, ranks, micro, start) == {
        key: whole[key] for key in range(start * batch, 20 * batch)
    }


def test_neighbouring_positions_get_unrelated_seeds():
    seeds = {
        mix(seed, use, step, piece)
        for seed in range(4)
        for use in range(7)
        for step in range(100)
        for piece in range(8)
    }
    assert len(seeds) == 4 * 7 * 100 * 8 and max(seeds) < 2**32


def test_tensors_are_reached_in_any_nesting():
    @dataclass(frozen=True)
    class Box:
        content: object

    Pair = collections.namedtuple("Pair", "left right")
    one = torch.ones(1)
    batch = collections.UserDict(a=[one, ("text", one)], b=Box({"c": Pair(one, None)}))
    there = moved(batch, "meta")
    assert type(there) is collections.UserDict and there["a"][1][0] == "text" and batch["a"][0] is one
    assert all(tensor.is_meta for tensor in (there["a"][0], there["a"][1][1], there["b"].content["c"].left))


def test_packed_sequences_sparse_tensors_and_objects_with_to_reach_the_device():
    class Graph:
        def __init__(self, nodes):
            self.nodes = nodes

        def to(self, device):
            return Graph(self.nodes.to(device))

    packed = torch.nn.utils.rnn.pack_sequence([torch.ones(1), torch.ones(2)], enforce_sorted=False)
    packed, graph, sparse = moved([packed, Graph(torch.ones(2)), torch.eye(2).to_sparse()], "meta")
    assert packed.data.is_meta and packed.sorted_indices.is_meta and packed.batch_sizes.tolist() == [2, 1]
    assert graph.nodes.is_meta and sparse.is_meta and sparse.is_sparse


def test_nested_results_are_flattened_and_must_be_numbers():
    assert flatten({"a": {"b": torch.tensor([2]), 3: np.float32(0.5)}}, "val/x/") == {
        "val/x/a/b": 2.0,
        "val/x/a/3": 0.5,
    }
    per_class = {"iou": torch.tensor([0.5, 1.0]), "confusion": np.array([[1, 2]]), "recall": [0.25]}
    assert flatten(per_class, "") == {
        "iou/0": 0.5,
        "iou/1": 1,
        "confusion/0/0": 1,
        "confusion/0/1": 2,
        "recall/0": 0.25,
    }
    for value in ("1.5", None):
        with pytest.raises(UserError, match=r"val/x/a/b .* not a single number"):
            flatten({"a": {"b": value}}, "val/x/")


@settings(max_examples=300)
@given(data=st.data())
def test_a_flipped_bit_is_noticed_or_changes_nothing(trained, data):
    whole = (trained / "checkpoints" / "step-000000012.pt").read_bytes()
    changed = bytearray(whole)
    changed[data.draw(st.integers(0, len(whole) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    (path := trained / "flipped.pt").write_bytes(changed)
    if checkpoints.damage_in(path) is None:
        assert repr(list(leaves(checkpoints.load(path)))) == repr(list(leaves(last_checkpoint(trained))))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda weights: weights,
        lambda weights: {"epoch": 3, "model_state_dict": {f"module.{key}": value for key, value in weights.items()}},
    ],
)
def test_starting_from_weights_reports_what_does_not_match(trained, tmp_path, wrap):
    weights = {**last_checkpoint(trained)["model"], "old.bias": torch.zeros(1)}
    del weights["head.bias"]
    torch.save(wrap(weights), tmp_path / "weights.pt")
    frozen = {
        "optimizers.body.lr": 0,
        "optimizers.head.lr": 0,
        "params.width": 4,
        "train.init_from": tmp_path / "weights.pt",
        "train.init_skip": ["head.bias"],
    }
    run = train_here(tmp_path / "run", frozen)
    assert torch.equal(last_checkpoint(run)["model"]["head.weight"], weights["head.weight"])
    assert "Missing keys: none. Unexpected keys: old.bias." in launcher.status(run)["attempts"][0]["notes"][0]


def test_weights_that_cannot_be_used_are_refused_by_name(trained, tmp_path):
    job, path = launcher.load_job(trained), tmp_path / "weights.pt"
    for content, message in [
        ({"head.weight": torch.zeros(9)}, r"head.weight is .*\[9\]"),
        ({"other": torch.zeros(1)}, "no key of .* matches"),
        ([1, 2], "holds no state dict"),
        ({"head.weight": os.getcwd}, "not safe to load"),
    ]:
        torch.save(content, path)
        with pytest.raises(UserError, match=message):
            initialise(job, path)
    torch.save(job.body.state_dict(), path)
    with pytest.raises(UserError, match=r"head.weight, head.bias would stay random.*train.init_skip"):
        initialise(job, path)


SCALED = """
import scales.first
from tests.support.extras import Line

class Scaled(Line):
    def scales(self):
        from scales import first, second
        return scales.first.SCALE, first.SCALE, second.SCALE
"""


def test_each_loaded_job_has_its_runs_code_and_the_caller_keeps_its_own(tmp_path, monkeypatch):
    def write_code(folder, scale):
        (folder / "scales").mkdir(parents=True)
        (folder / "scaled.py").write_text(SCALED)
        for name in ("__init__", "first", "second"):
            (folder / "scales" / f"{name}.py").write_text(f"SCALE = {scale}")

    write_code(today := tmp_path / "today", 100)
    monkeypatch.syspath_prepend(today)
    monkeypatch.setattr(builtins, "__import__", builtins.__import__)
    run = train_here(tmp_path / "1", {"job": f"{today}/scaled.py:Scaled"}, LINE)
    runs = {1: run, 2: shutil.copytree(run, tmp_path / "2")}
    for scale, folder in runs.items():
        write_code(folder / "code", scale)
    path = sys.path.copy()
    jobs = [launcher.load_job(folder) for folder in runs.values()]
    assert [job.scales() for job in jobs] == [(1, 1, 1), (2, 2, 2)]
    assert sys.modules["scaled"].Scaled(None).scales() == (100, 100, 100) and sys.path == path


@pytest.mark.slow
def test_an_update_waits_until_the_optimizers_state_has_been_copied(run):
    rank = lone_rank(make_run(run))
    weights, moments = torch.zeros(3), [torch.zeros(1000) for _ in range(2000)]
    rank.register("model", weights, Scope.REPLICATED)
    rank.register("optimizers", State(lambda: moments, is_optimizer_state=True), Scope.REPLICATED)
    rank.begin(1, survivors_save=False), rank.save()
    weights += 1
    rank.before_update()
    moments[-1] += 1
    rank.finish(None)
    saved = torch.load(rank.run.checkpoint(0), weights_only=True)
    assert not saved["model"].any() and not saved["optimizers"][-1].any()


def test_exported_weights_are_a_plain_state_dict(trained, tmp_path):
    assert export_weights(trained, tmp_path / "out.pt") == 12
    job = launcher.load_job(trained / "checkpoints" / "step-000000012.pt")
    torch.testing.assert_close(torch.load(tmp_path / "out.pt", weights_only=True), job.state_dict(), rtol=0, atol=0)
    assert not job.training and job.progress.step == 12


def test_the_device_is_an_index_into_the_visible_gpus(monkeypatch):
    config = Config(job="", resources=Resources(gpus=4))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    assert choose_device(config, Placement("slurm", 6, 8, 2), True) == torch.device("cuda", 2)
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "4,5,6,7"
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises((UserError, RuntimeError), match=r"needs GPU 2.*set train\.device=cpu"):
        choose_device(config, Placement("slurm", 6, 8, 2), True)


def test_rank_0_listens_only_on_the_address_that_it_publishes():
    with listen("127.0.0.1") as first, listen("127.0.0.1") as second:
        assert first.family == socket.AF_INET and first.getsockname()[0] == "127.0.0.1"
        assert first.getsockname()[1] != second.getsockname()[1]
