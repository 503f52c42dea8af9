"""Modes, parameters, optimizers and averages, and the state that a resume must bring back."""

import copy
import os
import random
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import launcher
from launcher import Callback, Output, UserError
from launcher.job.callbacks import Ema
from launcher.job.weights.export import export_weights
from tests.support.extras import Line
from tests.support.ranks import train_on_ranks
from tests.support.runs import EXTRAS, LINE, assert_same_bits, last_checkpoint, make_run
from tests.support.training import column, named, notes, train, weights


class Thawing(Line):
    """Its `train()` keeps one part in eval mode for the first epoch. A layer and a frozen model arrive in it."""

    def __init__(self, params):
        super().__init__(params)
        self.backbone = nn.Dropout()
        self.norm = nn.BatchNorm1d(1).eval()
        self.teacher = nn.Sequential(nn.Linear(1, 1), nn.Dropout()).eval().requires_grad_(False)

    def train(self, mode=True):
        super().train(mode)
        self.backbone.train(mode and self.progress.epoch > 0)
        return self

    def forward(self, batch):
        output = super().forward(batch)
        output.metrics = {name: float(module.training) for name, module in self.named_children()}
        return output


def test_overrides_of_train_run_and_what_the_job_froze_stays_frozen(run):
    train(run, Thawing, stops=[2, 4])
    assert column(run, "train/backbone") == [0, 0, 0, 1, 1, 1, 1, 1]
    assert column(run, "train/norm") == column(run, "train/teacher") == [0] * 8


class Pretrained(Thawing):
    def __init__(self, params):
        super().__init__(params)
        self.teacher.requires_grad_()


class ThawsLater(Thawing):
    def before_step(self):
        self.teacher.requires_grad_(self.progress.step > 1)


class OnPurpose(Pretrained):
    def train(self, mode=True):
        super().train(mode).teacher.eval()
        return self


def test_a_model_that_arrives_in_eval_mode_is_not_trained_so_unless_that_is_meant(tmp_path):
    for job in (Pretrained, ThawsLater):
        with pytest.raises(UserError, match=r"teacher would be trained in eval mode.*Call .train\(\)"):
            train(tmp_path / job.__name__, job)
    assert column(train(tmp_path / "meant", OnPurpose), "train/teacher") == [0] * 8


class Grouped(Line):
    def __init__(self, params):
        super().__init__(params)
        self.late, self.forgotten = nn.Parameter(torch.zeros(()), requires_grad=False), nn.Parameter(torch.zeros(()))

    def parameter_groups(self):
        return {"default": [self.weight, self.weight], "late": [p for p in [self.late] if p.requires_grad]}

    def before_step(self):
        if self.progress.step == 3:
            self.late.requires_grad_()

    def forward(self, batch):
        return Output({"sum": self.weight + self.late + self.forgotten})


def test_each_parameter_is_updated_once_a_step_or_named(run):
    train(run, Grouped, {"optimizers.late": {"name": "sgd", "lr": 1, "schedule": {"name": "constant"}}}, stops=[2, 5])
    assert {name: value.item() for name, value in weights(run).items()} == pytest.approx(
        {"weight": -0.8, "late": -5, "forgotten": 0}
    )
    assert "No optimizer updates forgotten" in notes(run)


class Grower(Callback):
    def on_step_start(self):
        if self.progress.step == 2:
            self.job.probe = nn.Parameter(torch.zeros(()))
            self.job.register_buffer("born", torch.ones(()))


class Probed(Line):
    def forward(self, batch):
        return Output({"sum": self.weight + getattr(self, "probe", 0)})


def test_a_parameter_that_a_callback_makes_is_trained_resumed_and_loaded(run):
    train(run, Probed, {"callbacks": [{"name": named(Grower)}]}, stops=[2, 4])
    assert weights(run)["probe"].item() == launcher.load_job(run).probe.item() == pytest.approx(-0.6)


class OnPlateau(Line):
    """It decides from what no resume can repeat."""

    def __init__(self, params):
        super().__init__(params)
        self.other, self.layers = nn.Parameter(torch.zeros(())), nn.Sequential(nn.Identity())

    def after_step(self):
        if self.progress.step == 2 and self.weight < 0:
            if self.params.report:
                self.layers.append(nn.Tanh())
            else:
                self.other = self.weight


@pytest.mark.parametrize(("appends", "name"), [(True, "layers.1"), (False, "other")])
def test_a_change_to_the_model_that_a_resume_cannot_repeat_is_refused(run, appends, name):
    with pytest.raises(UserError, match=f"made, tied or removed {name} while it trained"):
        train(run, OnPlateau, {"params.report": appends}, stops=[3])


class Switches(Line):
    """It changes its loss once, at step 1, or chooses it in each step from then on."""

    def __init__(self, params):
        super().__init__(params)
        self.reduce = torch.mean

    def forward(self, batch):
        if self.progress.step == 1 or (self.params.report and self.progress.step > 1):
            self.reduce = torch.sum
        return Output({"line": self.reduce(self.weight * batch[0])})


def test_a_function_that_an_earlier_step_put_in_place_is_chosen_again_or_named(tmp_path):
    assert_same_bits(train(tmp_path / "stopped", Switches, stops=[3]), train(tmp_path / "straight", Switches))
    with pytest.raises(UserError, match=r"had set \S*reduce to .*sum.*after the resume it is .*mean again"):
        train(tmp_path / "once", Switches, {"params.report": False}, stops=[3])


class MadeInForward(Line):
    def forward(self, batch):
        if not hasattr(self, "late"):
            self.late = nn.Parameter(torch.randn(()))
        return Output({"sum": self.weight + self.late})


class Reentrant(Line):
    def __init__(self, params):
        super().__init__(params)
        self.block = nn.Linear(1, 1)

    def forward(self, batch):
        hidden = self.weight * batch[0][:, None]
        for _ in range(2):
            hidden = torch.utils.checkpoint.checkpoint(self.block, hidden, use_reentrant=True)
        return Output({"mean": hidden.mean()})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "way_out"), [(MadeInForward, r"made late.*__init__ or before_step"), (Reentrant, "use_reentrant=False")]
)
def test_what_several_ranks_cannot_train_names_the_way_out(run, job, way_out):
    with pytest.raises(RuntimeError, match=f"UserError.*{way_out}"):
        train(run, job, ranks=2)


class Clipper(Callback):
    """Its state follows each rank's own samples."""

    def __init__(self):
        self.state = {"seen": 0.0, "constant": torch.ones(1000)}

    def on_step_end(self):
        self.job.shift = self.state["seen"] = self.state["seen"] + self.job.baseline

    def on_train_start(self):
        self.job.shift = self.state["seen"]

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Baseline(Line):
    def __init__(self, params):
        super().__init__(params)
        self.baseline = 0.0
        self.generators = [torch.Generator().manual_seed(1), np.random.default_rng(2), np.random.RandomState(3)]
        self.python = random.Random(4)

    def get_extra_state(self):
        return np.array([self.baseline])

    def set_extra_state(self, state):
        self.baseline = state.item()

    def forward(self, batch):
        own, modern, legacy = self.generators
        draws = int(batch[0].sum())  # so that the ranks' generators drift apart
        noise = (
            torch.rand(draws, generator=own).sum() + modern.random() + legacy.rand(draws).sum() + self.python.random()
        )
        self.baseline += 0.1 * (batch[0].mean().item() - self.baseline)
        return Output({"fit": (self.weight - self.baseline - 0.1 * getattr(self, "shift", 0) - noise).square()})


@pytest.mark.slow
def test_each_rank_gets_its_own_state_back(tmp_path):
    settings = {"callbacks": [{"name": named(Clipper)}]}
    stopped = train(tmp_path / "stopped", Baseline, settings, ranks=2, stops=[2, 4])
    assert_same_bits(stopped, train(tmp_path / "straight", Baseline, settings, ranks=2))
    first, second = last_checkpoint(stopped)["rank_differences"]
    differing = {path[-1] if path[0] == "callbacks" else path[1] for path, _ in second if path[0] != "attributes"}
    assert not first and differing == {"_extra_state", "seen", "generators.0", "generators.2"}


@pytest.mark.slow
def test_on_other_ranks_the_loss_of_that_state_is_said(run):
    make_run(run, {"job": named(Baseline), "callbacks": [{"name": f"{EXTRAS}:StopAt", "steps": [2]}]}, LINE)
    train_on_ranks(run, 2)
    launcher.Trainer(run)()
    assert "differed between its 2 ranks" in notes(run)


class Annealed(Line):
    def __init__(self, params):
        super().__init__(params)
        self.temperature, self.peak, self.recent, self.is_set_up = 1.0, None, [], False
        self.normed, self.squash = nn.utils.spectral_norm(nn.Linear(1, 1)).requires_grad_(False), nn.Tanh()
        self.bank = torch.zeros(4096, 32)
        self.register_buffer("queue", torch.zeros(2), persistent=False)

    def before_step(self):
        if not self.is_set_up:
            self.is_set_up = True
            self.normed.register_forward_hook(lambda module, inputs, output: output + 1)

    def after_step(self):
        self.temperature *= 0.9
        self.queue += 1
        self.bank[self.progress.step] = 1
        self.recent.append(self.progress.step)
        self.peak = self.normed(torch.ones(1)).item()
        if self.progress.step == 2:
            self.squash = nn.Sigmoid()

    def forward(self, batch):
        if self.training and str(self.progress.step) == os.environ.get("CRASH_AT"):
            raise ValueError("planted")
        factor = self.temperature + (self.peak or 0) + len(self.recent) + self.bank.mean() + self.queue.sum()
        return Output({"fit": self.squash(self.weight) * factor})


class Counter(Callback):
    steps = passes = 0

    def on_train_start(self):
        self.job.register_forward_hook(self.count)

    def count(self, *arguments):
        self.passes += 1

    def on_step_end(self):
        self.steps += 1
        self.log("steps", self.steps)
        self.log("passes", self.passes)


def test_attributes_come_back_and_a_flag_does_not_hide_a_set_up(tmp_path):
    settings = {"callbacks": [{"name": named(Counter)}]}
    run = train(tmp_path / "stopped", Annealed, settings, stops=[1, 2, 5])
    assert_same_bits(run, train(tmp_path / "straight", Annealed, settings | {"validation.trial_batches": 0}))
    assert column(run, "steps") == [*range(1, 9)] and not notes(run)
    job = launcher.load_job(run)
    assert job.temperature == pytest.approx(0.9**8) and isinstance(job.squash, nn.Sigmoid)


def test_a_survivor_saves_the_attributes_too(tmp_path, run, monkeypatch):
    monkeypatch.setenv("CRASH_AT", "4")
    with pytest.raises(ValueError, match="planted"):
        train(run, Annealed)
    assert last_checkpoint(run)["step"] == 4
    monkeypatch.delenv("CRASH_AT")
    launcher.Trainer(run)()
    assert_same_bits(run, train(tmp_path / "straight", Annealed))


COUNTING = """
from tests.support.extras import Line

class Counting(Line):
    steps = 0

    def after_step(self):
        self.steps += 1
"""


def test_a_module_called_job_does_not_hide_the_jobs_attributes(tmp_path, run, monkeypatch):
    (tmp_path / "job.py").write_text(COUNTING)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "job", None)  # so that it is put back as it was
    del sys.modules["job"]
    assert launcher.load_job(train(run, Line, {"job": "job:Counting"}, stops=[5])).steps == 8


def test_an_attribute_that_is_left_out_starts_over(run):
    train(run, Annealed, {"callbacks": [{"name": named(Counter)}], "checkpoint.leave_out": ["steps"]}, stops=[5])
    assert column(run, "steps") == [1, 2, 3, 4, 5, 1, 2, 3]


def test_a_resume_under_another_torch_says_so(run, monkeypatch):
    trainer = launcher.Trainer(make_run(run, {"callbacks": [{"name": f"{EXTRAS}:StopAt", "steps": [2]}]}, LINE))
    with pytest.raises(SystemExit):
        trainer()
    version = torch.__version__
    monkeypatch.setattr(torch, "__version__", type(version)("9.9.0"))
    trainer()
    assert f"had torch {version}, and this has 9.9.0" in notes(run)


class Buffered(Line):
    def __init__(self, params):
        super().__init__(params)
        self.half_weight = nn.Parameter(torch.ones((), dtype=torch.bfloat16))
        self.register_buffer("mask", torch.tensor([0, -torch.inf]))
        self.register_buffer("steps", torch.zeros((), dtype=torch.long))
        self.register_buffer("counter", torch.zeros(()))
        self.register_buffer("rebound", torch.zeros(()))

    def after_step(self):
        self.steps += 1
        self.rebound = self.steps + 0.5
        self.counter += 1
        self.half_weight.data.fill_(2)

    def forward(self, batch):
        output = super().forward(batch)
        output.metrics = {"rebound": self.rebound}
        return output


class OwnEma(Ema):
    pass


def test_the_average_is_right_for_every_dtype_and_buffer_and_in_a_subclass(run, tmp_path):
    train(run, Buffered, {"callbacks": [{"name": named(OwnEma), "decay": 0.9}]}, stops=[4])
    rebound, half = 0.0, 1.0
    for step in range(1, 9):
        rebound += (step + 0.5 - rebound) * 9 / (step + 9)
        half += (2 - half) * 9 / (step + 9)
    assert last_checkpoint(run)["callbacks"][0]["average"]["half_weight"].item() == pytest.approx(half, rel=1e-6) != 2
    export_weights(run, tmp_path / "out.pt")
    exported = torch.load(tmp_path / "out.pt", weights_only=True)
    assert exported["rebound"].item() == pytest.approx(rebound) == column(run, "val/same/rebound")[-1]
    assert (exported["steps"], exported["counter"], exported["mask"].tolist()) == (8, 8, [0, -torch.inf])
    assert exported["half_weight"].dtype is torch.bfloat16


class TwoFaced(torch.optim.SGD):
    """As a schedule-free optimizer does, it swaps other weights in for evaluation: here, those plus 100."""

    is_training = None

    def train(self):
        self.switch(True)

    def eval(self):
        self.switch(False)

    @torch.no_grad()
    def switch(self, is_training):
        if self.is_training == (not is_training):
            self.param_groups[0]["params"][0].add_(-100 if is_training else 100)
        self.is_training = is_training

    def step(self, closure=None):
        assert self.is_training
        super().step()


def test_an_optimizer_with_modes_is_told_of_them(tmp_path):
    settings = {"optimizers.default.name": named(TwoFaced)}
    run = train(tmp_path / "stopped", Line, settings, stops=[2, 3])
    assert_same_bits(run, train(tmp_path / "straight", Line, settings))
    trained = weights(train(tmp_path / "plain", Line))["weight"].item()
    assert weights(run)["weight"].item() == pytest.approx(trained, abs=1e-4)
    assert launcher.load_job(run).weight.item() == pytest.approx(trained + 100)
    assert column(run, "val/same/loss")[-1] == pytest.approx((trained + 100) * 5.5)


@pytest.mark.slow
def test_an_optimizer_that_needs_a_closure_is_refused_before_the_queue(run):
    with pytest.raises(UserError, match=r"optimizers.default.name.*LBFGS needs a closure"):
        launcher.create(LINE, {"optimizers.default.name": "lbfgs"}, run_dir=run)
    assert not run.exists()


class Surgery(Line):
    """Each change is one that torch does not report, or that depends on the gradients of its time."""

    def __init__(self, params):
        super().__init__(params)
        self.layers, self.auxiliary = nn.ModuleList([nn.Linear(4, 1)]), nn.Linear(1, 1)
        self.points = nn.Parameter(torch.arange(4.0))

    def after_step(self):
        if self.progress.step == 1:
            self.layers.insert(0, copy.deepcopy(self.layers[0]))
        if self.progress.step == 2:
            del self.auxiliary
        if self.progress.step == 4:
            self.points = nn.Parameter(self.points.detach()[self.points.grad > 0])

    def forward(self, batch):
        layers = sum(layer(torch.ones(4)) for layer in self.layers)
        return Output({"sum": self.weight + layers.sum() + self.points.square().sum()})


class Pruner(Callback):
    def on_train_start(self):
        self.steps = []

    def on_step_end(self):
        self.steps.append(self.progress.step)

    def on_validation_end(self, results):
        prune.l1_unstructured(self.job.layers[-1], "weight", 1)


def test_a_model_that_is_cut_and_pruned_while_it_trains_resumes_exactly(tmp_path):
    settings = {"callbacks": [{"name": named(Pruner)}, {"name": "ema"}]}
    run = train(tmp_path / "stopped", Surgery, settings, stops=[2, 5, 7])
    assert_same_bits(run, train(tmp_path / "straight", Surgery, settings))
    job = launcher.load_job(run)
    assert len(job.points) == 3 and sorted(job.layers[1].weight_mask[0].tolist()) == [0, 0, 0, 1]
    assert weights(run)["layers.0.bias"].item() == pytest.approx(weights(run)["layers.1.bias"].item())
