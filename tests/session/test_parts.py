"""The pieces of a rank's side, each alone."""

import copy
import os
import signal
import time
from collections import Counter, OrderedDict, defaultdict, deque
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from launcher import Session, UserError
from launcher.config.schema import Config
from launcher.core import checkpoints, signals, vote
from launcher.core.digest import digest as whole_digest
from launcher.core.digest import exact_digest, quick_digest
from launcher.core.metrics import MetricsWriter
from launcher.core.nested import as_plain, from_bytes, from_plain, to_bytes
from launcher.core.registry import Scope
from launcher.runs.directory import Run
from tests.support.attempts import STOPPED, attempt, lone_rank, new_run, term
from tests.support.runs import metrics
from tests.support.waiting import wait_until


def test_a_checkpoint_holds_the_state_as_it_was_at_the_save(run):
    state = {
        "tensor": torch.zeros(3),
        "array": np.arange(3, dtype=np.uint32),
        "window": deque([1, 2], 2),
        "lists": defaultdict(list, a=[1]),
        "milestones": Counter([3, 3]),
        "huge": 2**127,
    }
    before, rank = copy.deepcopy(state), lone_rank(new_run(run))
    rank.register("state", state, Scope.PER_RANK)
    rank.load(), rank.begin(1, survivors_save=False), rank.save()
    state["tensor"] += 1
    state["array"] += 1
    state["lists"]["a"].append(2)
    rank.finish(None)
    loaded = checkpoints.load(rank.run.checkpoint(0))["state"]
    assert {key: repr(loaded[key]) for key in before} == {key: repr(value) for key, value in before.items()}


def test_state_that_would_not_load_safely_is_refused_by_its_key():
    with pytest.raises(UserError, match=r"notes\.1\.rate is a Fraction"):
        as_plain({"notes": [0, {"rate": Fraction(1, 3)}]})


def test_all_that_a_checkpoint_can_hold_travels_between_ranks_unchanged():
    tensors = [
        torch.rand(3, 2).T,
        torch.tensor(5),
        torch.rand(2).bfloat16(),
        torch.empty(0, 2),
        torch.eye(2).to_sparse(),
    ]
    weights = torch.nn.BatchNorm1d(1).state_dict()
    others = [torch.int8, torch.device("cpu"), torch.Size([2]), Counter("aab"), {(1, 2): {3}}, 2**127, 1j, b"x"]
    value = [tensors, weights, others, np.arange(2.0), deque([OrderedDict(a=1)], 3), defaultdict(int, a=1)]
    arrived = from_plain(from_bytes(to_bytes(as_plain(value))))
    assert repr(arrived) == repr(value) and arrived[1]._metadata == weights._metadata


def test_pruning_spares_the_best(run):
    rank = lone_rank(new_run(run, checkpoint={"keep": 2, "best": "loss"}))
    rank.load(), rank.begin(5, survivors_save=False)
    for rank.step in range(1, 6):
        rank.judge(abs(rank.step - 2))
        rank.save(is_last=True)
    rank.finish(None)
    assert rank.run.checkpoint_steps() == [2, 4, 5]
    assert rank.run.best_checkpoint.resolve() == rank.run.checkpoint(2).resolve()


def test_a_run_whose_checkpoints_are_all_damaged_never_starts_from_zero(run):
    (stored := Run(new_run(run))).make_session_files()
    stored.checkpoint(3).write_bytes(b"PK")
    with pytest.raises(UserError, match=r"No whole checkpoint.*step-000000003\.pt: it is cut short"):
        checkpoints.step_to_resume(stored)


def test_metrics_show_each_step_once_across_attempts(run):
    first = MetricsWriter(Run(new_run(run)), 1, 0)
    first.write({1: {"a": 1.0}, 2: {"a": 2.0, "é": float("inf")}, 3: {"a": 3.0}})
    first.close()
    second = MetricsWriter(Run(run), 2, first_step=3)
    second.write({2: {"b": 5.0}, 3: {"a": 4.0}})
    second.close()
    assert metrics(run) == [{"step": 1, "a": 1}, {"step": 2, "a": 2, "é": None, "b": 5}, {"step": 3, "a": 4}]


@given(st.integers(1, 9), st.integers(1, 9), st.integers(0, 20), st.lists(st.integers(1, 32), min_size=1))
def test_no_line_and_no_save_falls_between_two_votes(log_every, save_every, step, strides):
    config = Config.model_validate({"log": {"every_steps": log_every}, "checkpoint": {"every_steps": save_every}})
    planned = vote.Schedule(config, step)
    for stride in strides:
        assert all(between % log_every and between % save_every for between in range(step + 1, planned.next_vote))
        step = planned.next_vote
        assert (step >= planned.next_line, step >= planned.next_save) == (step % log_every == 0, step % save_every == 0)
        planned.plan(step, stride)


def test_slow_steps_get_a_vote_each(monkeypatch):
    monkeypatch.setattr(time, "perf_counter", iter([0.0, 0.0, 20 * 0.51, 20 * 0.001]).__next__)
    (planned := vote.Schedule(Config(), 0)).plan(0, 20)
    assert [planned.proposed_stride(20), planned.proposed_stride(20)] == [1, vote.MAX_STEPS_PER_VOTE]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool])
@pytest.mark.parametrize("size", [5, 100_000])
@pytest.mark.parametrize("digest", [whole_digest, quick_digest, exact_digest])
def test_a_digest_notices_one_changed_element(dtype, size, digest):
    tensor = torch.zeros(size, dtype=dtype)
    before = digest({"a": [tensor, object()]})
    assert digest({"a": [tensor.clone(), object()]}) == before
    tensor[3] = 1
    assert digest({"a": [tensor, object()]}) != before


def process_id(samples):
    return os.getpid()


def test_a_scripts_loader_workers_outlive_a_signal_to_all_processes(run):
    def script():
        session, workers = Session(), []
        for _ in session.epochs(1):
            for worker in session.batches(DataLoader(range(50), num_workers=1, collate_fn=process_id)):
                workers.append(worker)
                os.kill(worker, signal.SIGTERM if len(workers) % 2 else signal.SIGINT)
                if len(workers) == 20:
                    term()

    assert attempt(run, script) == STOPPED and Run(run).checkpoint_steps() == [20]


def test_a_loader_worker_ends_on_a_signal_that_its_rank_has_not_had(run, monkeypatch):
    def script():
        for _ in Session().steps(1):
            batches = iter(DataLoader(range(50), num_workers=1, collate_fn=process_id))
            os.kill(next(batches), signal.SIGTERM)
            wait_until(lambda: not batches._workers[0].is_alive(), "the worker to end")  # noqa: B023
            return batches._workers[0].exitcode
        return None

    monkeypatch.setattr(signals, "WORKER_SECONDS", 0.1)
    assert attempt(run, script) == 0
