"""Survivors save the last finished step, or say why they cannot. These ranks have no supervisor."""

import copy
import os
import random
import signal
from itertools import product

import pytest
import torch
from torch import nn

import launcher
from launcher.core.checkpointer import RecoveryClock
from launcher.core.registry import Registry, Scope
from launcher.core.snapshot import SMALL_BYTES, Snapshots, StateChanged, filled
from launcher.core.world import World
from launcher.job.callbacks import Ema
from launcher.runs.directory import Run
from launcher.runs.events import rank_events, record_event
from launcher.runs.protocol import Aborting, Rescued
from tests.support import toy_kinds
from tests.support.ranks import complete_on_ranks, started_ranks
from tests.support.runs import assert_same_bits, attempts, last_checkpoint, make_run, train_here
from tests.support.toy import Toy, reach
from tests.support.training import named, notes
from tests.support.waiting import wait_until

FAULTY = {
    "job": named(toy_kinds.FaultyToy),
    "callbacks": [{"name": "ema", "decay": 0.9}, {"name": named(toy_kinds.Diary)}],
    "recovery.checkpoints": False,
}


def strike(run, orders, ranks, point, how, rank):
    """Returns the step that the run would go on from."""
    orders.give(point, "hold" if how == "freeze" else how, rank)
    with started_ranks(run, ranks) as processes:
        wait_until(lambda: not (orders.folder / point).exists() or not processes[rank].is_alive(), point, pause=0.02)
        assert not (orders.folder / point).exists(), launcher.status(run)
        if how == "freeze":
            os.kill(orders.arrival(point), signal.SIGSTOP)
            number = len(attempts(run))
            record_event(Run(run).attempt_file(number), Aborting())
            wait_until(lambda: any(isinstance(each, Rescued) for each in rank_events(Run(run), number)), "the rescue")
        else:
            wait_until(lambda: not any(process.is_alive() for process in processes), "all ranks to end", pause=0.02)
    return max(Run(run).checkpoint_steps(), default=0)


def undisturbed_on(ranks, run, settings):
    return complete_on_ranks(make_run(run.with_name("undisturbed"), settings), ranks)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["die", "raise", "freeze"])
def test_three_ranks_lose_no_step_and_change_no_bit(run, orders, how):
    """A line of metrics is due after steps 3, 6 and 9, and a validation after step 8, which swaps in the average."""
    settings = FAULTY | {"train.steps": 18, "validation.every_steps": 8, "recovery.checkpoints": True}
    reference, other = undisturbed_on(3, run, settings), 1 if how == "die" else 2
    make_run(run, settings)
    faults = [*zip((2, 3, 5, 6, 7, 9), product(("load", "forward", "backward"), (0, other)), strict=True)]
    faults += [(8, ("validate", 0)), (16, ("validate", other))]
    for step, (place, rank) in sorted(faults):
        assert strike(run, orders, 3, f"{place}-{step}", how, rank) == step, (place, rank)
    assert_same_bits(complete_on_ranks(run, 3), reference)
    # Diary's load_state_dict() assigns its attributes, so those count as changed only after a resume.
    ours, theirs = (
        [[(key, value) for key, value in own if key[:3] != ("attributes", "values", "Diary")] for own in ranks]
        for ranks in (last_checkpoint(each)["rank_differences"] for each in (run, reference))
    )
    assert repr(ours) == repr(theirs) and "level" in repr(ours)
    assert os.listdir(run / "checkpoints") == ["step-000000018.pt"]


@pytest.mark.slow
def test_a_rank_that_dies_in_its_update_costs_steps_only_if_it_has_state_of_its_own(run, orders):
    settings = FAULTY | {"checkpoint.every_steps": 4}
    make_run(run, settings)
    assert strike(run, orders, 3, "update-6", "die", 1) == 6  # of so small a model, the others have a copy
    assert_same_bits(complete_on_ranks(run, 3), undisturbed_on(3, run, settings))

    run, settings = run.parent / "large" / "run", settings | {"params.width": 600}
    assert strike(make_run(run, settings), orders, 3, "update-6", "die", 1) == 4
    assert "Step 7 could not be saved after the fault: rank 1 has state of its own" in notes(run)
    assert_same_bits(complete_on_ranks(run, 3), undisturbed_on(3, run, settings))

    settings |= {"callbacks": [{"name": "ema"}]}
    plain = make_run(run.parent / "plain" / "run", settings)
    assert strike(plain, orders, 3, "update-6", "die", 1) == 7
    ours, theirs = (last_checkpoint(each) for each in (complete_on_ranks(plain, 3), undisturbed_on(3, plain, settings)))
    torch.testing.assert_close(
        *([state["model"], state["callbacks"][0]["average"]] for state in (ours, theirs)), rtol=0, atol=0
    )


class WarmingAverage(Ema):
    starts = 0

    def on_step_start(self):
        self.starts += 1
        self.decay = self.starts / (self.starts + 20)

    def state_dict(self):
        return super().state_dict() | {"starts": self.starts}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.starts = state["starts"]


class Busy(Toy):
    """Changes all that a forward pass may, before the point at which it is made to fail."""

    def __init__(self, params):
        super().__init__(params)
        self.register_buffer("table", torch.rand(SMALL_BYTES))
        self.register_buffer("same_sum", self.table.flip(0))
        self.register_buffer("calls", torch.zeros(()))
        self.dice, self.seen = random.Random(0), 0

    def forward(self, batch):
        if self.training:
            self.calls, self.seen = self.calls + 1, self.seen + 1
            batch["x"] = batch["x"] + self.dice.random() + self.calls / 100 + self.seen / 100 + self.table[0]
            self.meddle()
        return super().forward(batch)

    def meddle(self):
        pass

    def get_extra_state(self):
        return self.seen

    def set_extra_state(self, state):
        self.seen = state


class ChangesAWeight(Busy):
    def meddle(self):
        self.head.weight.data[0, 3] *= 0.999


class ChangesALargeBuffer(Busy):
    def meddle(self):
        self.table[0] += 0.01


class MovesValues(Busy):
    def meddle(self):
        self.table.copy_(self.table.roll(1))


class MakesAGenerator(Busy):
    def meddle(self):
        if self.progress.step == 6:
            self.late = random.Random(1)


class Unfreezes(Busy):
    def before_step(self):
        self.head.bias.requires_grad = self.progress.step >= 6


class RaisesBetweenItsUpdates(Toy):
    def training_step(self, batch, step):
        losses = self.head(self.body(batch["x"])).square().mean(), self.head.weight.square().mean()
        step.optimize("body", losses[0])
        reach(f"step-{self.progress.step}")
        step.optimize("head", losses[1])

    def val_data(self):
        return {}


class LargeAndRaisesBetweenItsUpdates(RaisesBetweenItsUpdates):
    class Params(Toy.Params):
        width: int = 600


@pytest.mark.parametrize(
    ("job", "why_not"),
    [
        (Busy, None),
        (toy_kinds.StreamingToy, None),
        (toy_kinds.SteppingToy, None),
        (ChangesAWeight, "model has changed since"),
        (ChangesALargeBuffer, "model has changed since"),
        (MovesValues, "model has changed since"),
        (MakesAGenerator, "generators has gained or replaced"),
        (Unfreezes, None),
        (RaisesBetweenItsUpdates, None),
        (LargeAndRaisesBetweenItsUpdates, "the fault came within the next update"),
    ],
)
@pytest.mark.slow
def test_one_rank_that_raises_saves_only_what_is_whole(run, orders, job, why_not):
    settings = {"job": named(job), "checkpoint.every_steps": 4, "recovery.checkpoints": False}
    settings |= {"train.micro_batch_size": None, "callbacks": [{"name": named(WarmingAverage)}]}
    reference = train_here(run.with_name("undisturbed"), settings)
    orders.give("step-6", "raise")
    with pytest.raises(ValueError, match="the toy broke"):
        train_here(run, settings)
    assert launcher.status(run)["step"] == (4 if why_not else 6)
    assert (f"Step 6 could not be saved after the fault: {why_not}" in notes(run)) == bool(why_not)
    launcher.Trainer(run)()
    assert_same_bits(run, reference)


def test_saves_after_faults_do_not_push_out_the_regular_checkpoints(run, orders):
    make_run(run, {"checkpoint": {"every_steps": 3, "keep": 2}, "validation.every_steps": 100})
    for step in (1, 2, 7, 8):
        orders.give(f"step-{step}", "raise")
        with pytest.raises(ValueError, match="the toy broke"):
            launcher.Trainer(run)()
    assert Run(run).checkpoint_steps() == [3, 6, 7, 8]
    launcher.Trainer(run)()
    assert sorted(os.listdir(run / "checkpoints")) == ["step-000000009.pt", "step-000000012.pt"]


class Adapted(Toy):
    def __init__(self, params):
        super().__init__(params)
        self.base = nn.Parameter(torch.rand(2**20), requires_grad=False)


def test_a_survivor_leaves_out_the_frozen_base(run, orders):
    settings = {"job": named(Adapted), "recovery.checkpoints": False, "validation.every_steps": 100}
    orders.give("step-2", "raise")
    with pytest.raises(ValueError, match="the toy broke"):
        train_here(run, settings)
    [base] = Run(run).checkpoint_parts.iterdir()
    assert Run(run).checkpoint(2).stat().st_size < 0.1 * base.stat().st_size
    launcher.Trainer(run)()
    assert_same_bits(run, train_here(run.with_name("undisturbed"), settings))


class Slow(launcher.Callback):
    def state_dict(self):
        return {"history": [nn.Linear(1, 1).state_dict() for _ in range(200)]}


def test_state_that_is_dear_to_note_is_not_noted_for_long(run):
    train_here(run, {"train.steps": 21, "callbacks": [{"name": named(Slow)}]})
    assert "Survivors will not save after a fault: noting the state" in notes(run)


def test_rolling_checkpoints_leave_the_cadences_as_they_are(run, orders, monkeypatch):
    monkeypatch.setattr(RecoveryClock, "is_due", lambda self: True)
    settings = {"checkpoint": {"every_steps": 5, "keep": 2}, "recovery.survivors_save": False, "train.steps": 14}
    orders.give("step-13", "raise")
    with pytest.raises(ValueError, match="the toy broke"):
        train_here(run, settings)
    assert Run(run).checkpoint_steps() == [5, 10, 13]
    launcher.Trainer(run)()
    assert Run(run).checkpoint_steps() == [10, 14]
    assert_same_bits(run, train_here(run.with_name("undisturbed"), settings | {"recovery.checkpoints": False}))


@pytest.mark.parametrize(
    ("pause", "write", "processor", "interval"), [(1, 8, 2, 300), (0.1, 60, 0.1, 600), (0, 0, 0, 2)]
)
def test_the_interval_follows_from_the_measured_cost(pause, write, processor, interval):
    clock = RecoveryClock(10**9)
    clock.note_pause(pause)
    clock.note_write(write, processor)
    assert clock.interval == pytest.approx(interval)
    assert clock.is_due_before_validation() == (write == 0)
    clock.note_validation(1000)
    assert clock.is_due_before_validation()


def snapshot_of(state):
    """Gives that state as it was at this call."""
    registry = Registry(world := World())
    registry.register(("state",), state, Scope.PER_RANK)
    [taken] = Snapshots(registry, world).take(0, "step", False).taken()
    return lambda: filled(taken.layout.outline, taken.own, taken.shared_tensors())


def test_a_snapshot_copies_small_tensors_and_vouches_for_large_ones():
    large = torch.rand(SMALL_BYTES).bfloat16()
    kinds = [torch.rand(3, 2).T, torch.tensor(5), torch.tensor([True]), torch.rand(2).bfloat16(), torch.empty(0, 2)]
    kinds += [
        torch.rand(2, dtype=torch.cdouble),
        torch.rand(4)[::2],
        torch.rand(2, 3, 2, 2).to(memory_format=torch.channels_last),
    ]
    state = {"small": [*kinds, nn.Parameter(torch.rand(4))], "large": large, "sparse": torch.eye(2).to_sparse()}
    expected, then = copy.deepcopy(state), snapshot_of(state)
    for each in (*kinds, state["sparse"]):
        each.zero_()
    torch.testing.assert_close(then(), expected, rtol=0, atol=0)
    large[7] += 1
    with pytest.raises(StateChanged):
        then()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool, torch.complex64])
def test_checksums_notice_a_mask_that_has_only_moved_in_any_layout(dtype):
    for mask in (torch.eye(1100).to(dtype), torch.eye(1100).to(dtype).T):
        then = snapshot_of({"mask": mask})
        assert torch.equal(then()["mask"], mask)
        mask.copy_(mask.flip(0))
        with pytest.raises(StateChanged):
            then()
