"""Loops that keep state in plain variables. Stopped or crashed at any step, each ends as it does without a Session."""

import argparse
import copy
import dataclasses
import gc
import math
import random
import sys
import weakref
from collections import UserDict, deque, namedtuple

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torchmetrics
from omegaconf import OmegaConf
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, WeightedRandomSampler
from tqdm import tqdm

import launcher
from launcher import UserError
from launcher.core.checkpointer import Checkpointer
from launcher.core.liveness import live_variables
from launcher.core.nested import as_plain
from launcher.core.script import ScriptRank
from tests.session.loops import NoSession
from tests.support.attempts import STOPPED, attempt, attempt_on, new_run, term

STEPS = 6
BEST = None


class Crash(Exception):
    pass


class Script:
    """The model, and the interruption, which comes at the end of an update."""

    def __init__(self, at=None, interrupt=term, plain=False):
        torch.manual_seed(0), np.random.seed(0), random.seed(0)
        self.at, self.interrupt = at, interrupt
        self.model = nn.Sequential(nn.Linear(2, 3), nn.Dropout(0.1), nn.Linear(3, 1))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.05, momentum=0.9)
        self.session = (NoSession if plain else launcher.Session)(model=self.model, optimizer=self.optimizer)

    def update(self, x=None, scale=1.0):
        loss = self.model(torch.randn(4, 2) if x is None else x).square().mean() * scale
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        if self.session.step == self.at:
            self.interrupt()
        return loss.detach()


def crash():
    raise Crash


def run_loop(loop, *arguments, **options):
    script = Script(*arguments, **options)
    try:
        return as_plain([loop(script), script.model.state_dict()], convert=lambda each, key: each.tolist())
    except Crash as error:
        ScriptRank.current.fail(error)
        return STOPPED


def numbers_and_containers(script):
    best, count, losses, seen, stats = math.inf, 0, [], set(), {"sum": 0.0, "inner": {"last": None}}
    average, alias = np.float32(1), losses
    for step in tqdm(script.session.steps(STEPS), disable=True):
        loss = script.update(scale=1 / (1 + count)).item()
        best, count, average = min(best, loss), count + 1, 0.9 * average + 0.1 * loss
        alias.append(loss), seen.add(step)
        stats["sum"] += loss
        if step == 2:
            stats["inner"]["last"] = "third"
    return best, losses, sorted(seen), stats, repr(average), alias is losses


def fetches_ahead(script):
    batch, total, bank = torch.randn(4, 2), torch.zeros(()), torch.zeros(400_000)
    pair, named, mapping = namedtuple("Pair", "x y")(1.0, 1.0), Batch(torch.ones(2)), UserDict(x=torch.ones(2))
    for step in script.session.steps(STEPS):
        total += script.update(batch * pair.x + named.x + mapping["x"] + bank[:2])
        if step >= 2:
            bank.data[step % 2] += 1
        batch, pair = torch.randn(4, 2), type(pair)(random.random(), 0.0)
        named, mapping = Batch(torch.rand(2)), UserDict(x=torch.rand(2))
    return total


class Levelled(Dataset):
    level = 0

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return torch.ones(2) * self.level


def a_metric_and_a_loaders_dataset(script):
    mean, loader = torchmetrics.MeanMetric(), DataLoader(Levelled())
    for _ in script.session.steps(STEPS):
        loader.dataset.level += 1
        mean.update(script.update(loader.dataset[0]))
    return mean.compute(), loader.dataset.level


@dataclasses.dataclass
class Batch:
    x: torch.Tensor


def first_assigned_in_the_loop(script):
    for step in script.session.steps(STEPS):
        if step == 0:
            hidden, latent = torch.ones(4, 2), torch.ones(2, requires_grad=True)
        loss = script.update(hidden + latent)
        hidden, latent = hidden * 0.5 + loss, (latent - latent.grad).detach().requires_grad_()
    return loss, latent


class Meter:
    def __init__(self):
        self.sum, self.count = 0.0, 0

    def add(self, value):
        self.sum, self.count = self.sum + float(value), self.count + 1


class Average:
    def __init__(self):
        self.value = torch.zeros(())

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def objects_and_globals(script):
    global BEST
    BEST, meters, window, average = math.inf, {"loss": Meter(), "calls": 0}, Meter(), Average()
    options, chance, script.model.temperature = argparse.Namespace(scale=1.0), np.random.default_rng(0), 1.0
    for step in script.session.steps(STEPS):
        loss = script.update(scale=options.scale * script.model.temperature * chance.random())
        if step == 2:
            window, script.model[1].p = Meter(), 0.5
        meters["loss"].add(loss), window.add(loss), average.value.lerp_(loss, 0.5)
        meters["calls"] += 1
        BEST, options.scale, script.model.temperature = min(BEST, loss.item()), options.scale * 0.9, 1 / (step + 2)
    return BEST, vars(meters["loss"]), meters["calls"], vars(window), average.value


def keeps_the_best_weights(script):
    copied = best_model = not_copied = None
    for step in script.session.steps(STEPS):
        script.update()
        if step == 1:
            copied, best_model = copy.deepcopy(script.model.state_dict()), copy.deepcopy(script.model)
            not_copied = script.model.state_dict()
    return copied, best_model.state_dict(), not_copied


def sets_up_once(script):
    is_set_up = is_hooked = has_decayed = False
    for step in script.session.steps(STEPS):
        if not is_set_up:
            scale, mask, is_set_up = math.cos, torch.ones(2), True
        if step >= 1 and not is_hooked:
            script.model.register_forward_hook(lambda module, inputs, output: output * 2)
            is_hooked = True
        if step >= 2 and not has_decayed:
            for group in script.optimizer.param_groups:
                group["lr"] *= 0.1
            has_decayed = True
        script.update(torch.randn(4, 2) * mask, scale(step))


def one_epoch(script, loader, weights):
    total, labels = 0.0, script.model(torch.ones(2)).detach()
    for x in script.session.batches(loader):
        total += script.update(x * weights + labels).item()
    return total, x


def in_epochs(script):
    data, weights, size, history = torch.randn(4, 2), torch.ones(2), 4, []
    for _ in script.session.epochs(3):
        size = max(1, size // 2)
        history.append(one_epoch(script, DataLoader(data[: 2 * size], size, shuffle=True), weights))
    return history


class Shuffling:
    def __init__(self):
        self.rows = torch.randn(2, 4, 2).tolist() * 2

    def __iter__(self):
        random.shuffle(self.rows)
        return map(torch.tensor, self.rows[:2])


def over_data_of_its_own(script):
    data, means = Shuffling(), []
    for _ in script.session.epochs(3):
        meter = Meter()
        for x in script.session.batches(data):
            meter.add(loss := script.update(x))
        means.append((meter.sum / meter.count, loss))
    return means


Transition = namedtuple("Transition", "x reward")


def keeps_records(script):
    replay, history, first = deque(maxlen=3), [], [Batch(torch.ones(2))]
    alias = first[0]
    for step in script.session.steps(STEPS):
        replay.append(Transition(torch.rand(2), step))
        history.append(Batch(torch.rand(2)))
        history[0].x, alias.x = history[0].x / 2, alias.x / 2
        script.update(sum(each.x * each.reward for each in replay) + sum(each.x for each in history) + first[0].x)


def with_a_teacher(script):
    teacher = None
    for step in script.session.steps(STEPS):
        script.update(scale=1.0 if teacher is None else teacher(torch.ones(50, 2)).mean())
        if step % 3 == 1:
            teacher = copy.deepcopy(script.model).eval().requires_grad_(False)


def weighs_its_samples(script):
    loader = DataLoader(torch.rand(50, 2), 10, sampler=(sampler := WeightedRandomSampler([1.0] * 50, 20)))
    for _ in script.session.epochs(STEPS // 2):
        for batch in script.session.batches(loader):
            script.update(batch)
        sampler.weights = torch.rand(50).double()


LOOPS = [
    *(keeps_records, with_a_teacher, weighs_its_samples),
    *(
        numbers_and_containers,
        a_metric_and_a_loaders_dataset,
        fetches_ahead,
        first_assigned_in_the_loop,
        objects_and_globals,
    ),
    *(keeps_the_best_weights, sets_up_once, in_epochs, over_data_of_its_own),
]


@pytest.mark.parametrize("interrupt", [term, crash])
@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_ends_as_without_a_session(run, loop, interrupt):
    for step in range(STEPS):
        assert attempt(run, run_loop, loop, step, interrupt) == STOPPED
    assert attempt(run, run_loop, loop) == run_loop(loop, plain=True)
    if loop is not fetches_ahead:  # whose change through `.data` only a save sees
        starts = [each["start_step"] for each in launcher.status(run)["attempts"]]
        assert starts == ([0, *range(STEPS)] if interrupt is crash else [*range(STEPS + 1)])


def test_another_loss_that_an_earlier_step_has_chosen_is_named(run):
    def loop(script):
        criterion = nn.L1Loss()
        for step in script.session.steps(STEPS):
            if step == 1:
                criterion = nn.MSELoss()
            script.update(scale=criterion(torch.ones(1), torch.tensor([3.0])))

    attempt(run, run_loop, loop, 2)
    with pytest.raises(UserError, match=r"had set .*criterion to MSELoss"):
        attempt(run, run_loop, loop)


@pytest.mark.timeout(120, method="thread")
def test_a_loop_that_is_closed_while_its_last_step_is_being_saved_does_not_block_that(run, monkeypatch):
    held = []

    def loop(script):
        held.append(script.session.steps(STEPS))
        for step in held[0]:
            crash() if step == 2 else script.update()

    def publish(*arguments, plain=Checkpointer.publish_for_survivor, **options):
        held[0].close()  # as the garbage collector may
        plain(*arguments, **options)

    monkeypatch.setattr(Checkpointer, "publish_for_survivor", publish)
    assert attempt(new_run(run, recovery={"checkpoints": False}), run_loop, loop) == STOPPED
    assert launcher.status(run)["step"] == 2


def test_status_lists_what_is_kept_and_a_name_can_be_left_out(run):
    attempt(new_run(run, checkpoint={"leave_out": ["seen"]}), run_loop, numbers_and_containers, 3)
    names = {each.removeprefix("numbers_and_containers.") for each in launcher.status(run)["kept"]}
    assert names == {"best", "count", "losses", "alias", "stats", "average"}
    assert attempt(run, run_loop, numbers_and_containers)[0][2] == [4, 5]


def test_what_has_not_changed_is_not_kept_and_no_temporary_outlives_its_variable(run):
    def script():
        data, teacher, session, references = torch.ones(2), nn.Linear(2, 2), launcher.Session(), []
        for _ in session.steps(3):
            activations = teacher(data)
            assert all(each() is None for each in references)
            references.append(weakref.ref(activations))

    attempt(run, script)
    assert launcher.status(run)["kept"] == []


def test_nothing_of_a_script_waits_for_the_garbage_collector(run):
    """A loader's iterator that is collected late waits long for its workers, and a tensor keeps its GPU's memory."""

    def script():
        helper = Crash()
        for _ in launcher.Session().steps(2):
            helper.args = ()
        return weakref.ref(helper)

    gc.disable()
    try:
        assert attempt(run, script)() is None
    finally:
        gc.enable()


def test_what_else_a_script_has_in_its_variables_is_left_alone(run, tmp_path):
    np.savez(tmp_path / "arrays.npz", objects=np.array([print]))
    np.zeros(4).tofile(tmp_path / "tokens.bin")

    def script():
        config = OmegaConf.create({"missing": "???", "broken": "${nowhere}"}, flags={"readonly": True})
        graph = torch.sparse_coo_tensor([[0], [0]], [1.0], (10**6, 10**6), check_invariants=True)
        with np.load(tmp_path / "arrays.npz") as archive, torch.inference_mode():
            others = {"version": sys.version_info, "tokens": np.memmap(tmp_path / "tokens.bin"), "mask": torch.ones(2)}
            others["itself"], count = others, 0
            for _ in launcher.Session().steps(2):
                count += 1
        return config, graph, archive, count

    assert attempt(run, script)[-1] == 2
    assert [each.rpartition(".")[2] for each in launcher.status(run)["kept"]] == ["count"]


def test_a_function_that_the_loop_has_replaced_stops_the_resume(run):
    def loop(script):
        scale = math.cos
        for step in script.session.steps(STEPS):
            scale = math.sin if step == 1 else scale
            script.update(scale=scale(step))

    attempt(run, run_loop, loop, 2)
    with pytest.raises(UserError, match=r"loop\.scale to sin, .* it is cos again.*leave_out=\[scale\]"):
        attempt(run, run_loop, loop)


def on_ranks(stop_at=None, plain=False):
    dist.init_process_group("gloo")
    data = torch.arange(24.0)
    batches = iter(DataLoader(data, 2, sampler=DistributedSampler(data)))
    session, batch, seen = (NoSession if plain else launcher.Session)(), next(batches), []
    for step in session.steps(3):
        seen += batch.tolist()
        batch = next(batches)
        if step == stop_at:
            term()
    return seen


@pytest.mark.slow
def test_each_rank_gets_its_own_back_and_other_ranks_cannot_share_a_fetched_batch(run):
    assert attempt_on(2, new_run(run, log={"every_steps": 1}), on_ranks, 0) == [STOPPED] * 2
    assert all("fetched ahead" in str(each) for each in attempt_on(3, run, on_ranks))
    assert attempt_on(2, run, on_ranks) == attempt_on(2, None, on_ranks, plain=True)


def test_a_variable_is_live_if_some_path_reads_it_first():
    source = """
for step in steps:
    temporary = carried + 1
    try:
        carried = risky = f(temporary)
    except ValueError:
        print(in_handler)
    after = [each + in_comprehension for each in risky]
print(after)
"""
    live = live_variables(compile(source, "", "exec"), 0)
    assert live - {"steps", "f", "print", "ValueError"} == {
        "carried",
        "risky",
        "in_handler",
        "in_comprehension",
        "after",
    }
