"""A Job on GPUs: its arithmetic, and where its state lives."""

import functools
import json
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn

import launcher
from launcher import Callback, Output
from launcher.core import rnn_dropout
from launcher.core.instances import instances
from tests.support.attempts import STOPPED, attempt, attempt_on, new_run, term
from tests.support.extras import Census, Line
from tests.support.runs import EXTRAS, TOY, assert_same_bits, attempts, last_checkpoint, make_run, metrics
from tests.support.toy import Toy
from tests.support.training import column, named, train, weights

pytestmark = pytest.mark.gpu

EXACT = {"train.deterministic": True}
ADAMW = {"optimizers.default.name": "adamw"}  # it skips a step on the device, which SGD leaves to the host
EVERY_STEP = {"checkpoint": {"every_steps": 1, "keep": 20}}


class OneGroup(Toy):
    parameter_groups = launcher.Job.parameter_groups


def assert_resumes_exactly(folder, job, settings, gpus, stop=3):
    run = train(folder / "stopped", job, EXACT | settings, gpus, [stop])
    assert [end for _, end, _ in attempts(run)] in ([stop, 8], [stop + 1, 8])  # the host may read the vote a step late
    assert_same_bits(run, train(folder / "straight", job, EXACT | settings, gpus))
    return run


def checkpoint_of(run, step):
    return torch.load(run / "checkpoints" / f"step-{step:09}.pt", weights_only=True)


@pytest.mark.parametrize(
    ("precision", "optimizer"), [("fp32", "sgd"), ("bf16", "adamw"), ("fp16", "sgd"), ("fp16", "adamw")]
)
def test_each_precision_resumes_exactly(tmp_path, precision, optimizer):
    settings = {"train.precision": precision, "optimizers.default.name": optimizer, "train.workers": 1}
    assert_resumes_exactly(tmp_path, OneGroup, settings, min(2, torch.cuda.device_count()))


def test_a_checkpoint_that_is_copied_beside_the_next_step_is_that_of_a_stop(tmp_path):
    settings = EXACT | ADAMW | {"params.width": 600}
    periodic = train(tmp_path / "periodic", OneGroup, settings | EVERY_STEP)
    stopped = train(tmp_path / "stopped", OneGroup, settings | {"checkpoint.keep": 20}, stops=[5])
    ours, theirs = (checkpoint_of(run, 5)["optimizers"]["default"]["optimizer"]["state"] for run in (periodic, stopped))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert all(value.isfinite().all() for state in ours.values() for value in state.values())


def test_a_host_that_runs_ahead_still_stops_and_skips_no_step(tmp_path):
    settings = ADAMW | {"log.every_steps": 100, "validation.every_steps": 100}
    assert not column(assert_resumes_exactly(tmp_path, Line, settings, gpus=1), "train/skipped_steps")


def counting_loop(logs):
    count = torch.zeros(4, device="cuda")
    session = launcher.Session(count=count)
    for step in session.steps(4):
        count += 1
        if logs:
            session.log(count=count.mean())
        if step == 1:
            term()
    return count.tolist()


@pytest.mark.parametrize("logs", [True, False])
def test_a_session_that_never_waits_saves_and_logs_what_was_queued(tmp_path, logs):
    run = new_run(tmp_path / "run", log={"every_steps": 2}, checkpoint={"every_steps": 1})
    assert [attempt(run, counting_loop, logs) for _ in range(2)] == [STOPPED, [4] * 4]
    assert column(run, "count") == ([1.5, 3.5] if logs else [])


class Recurrent(Line):
    def __init__(self, params):
        super().__init__(params)
        self.lstm = nn.LSTM(1, 8, num_layers=2, dropout=0.5)

    def forward(self, batch):
        hidden, _ = self.lstm(batch[0].view(1, -1, 1))
        return Output({"fit": (hidden + self.weight - 1).square().mean()})


@pytest.mark.filterwarnings("ignore:PyTorch was compiled without cuDNN")
def test_an_rnn_with_dropout_resumes_exactly_in_deterministic_mode(tmp_path):
    assert_resumes_exactly(tmp_path, Recurrent, {}, gpus=1)


def loop_with_an_rnn(cudnns_state):
    lstm = nn.LSTM(1, 8, num_layers=2, dropout=0.5).cuda()
    torch.manual_seed(0)
    draws = []
    for step in launcher.Session(lstm=lstm).steps(4):
        draws.append((cudnns_state.add_(1) + torch.rand(1, device="cuda")).item())
        if step == 1:
            term()
    return draws


@pytest.mark.filterwarnings("ignore:PyTorch was compiled without cuDNN")
def test_a_session_saves_what_cudnn_hands_an_rnn_for_its_dropout(run, standin, monkeypatch):
    """A tensor of the test's plays that state. tests/contract/test_tuned.py has the real one."""
    monkeypatch.setattr(rnn_dropout, "_rnns", functools.cache(lambda: set(instances(nn.RNNBase))))
    monkeypatch.setattr(rnn_dropout, "dropout_state_behind", lambda output: state)
    new_run(run, checkpoint={"leave_out": ["cudnns_state"]})
    ends = [attempt(run, loop_with_an_rnn, state := torch.zeros(1, device="cuda")) for _ in range(2)]
    torch.manual_seed(0)
    assert ends == [STOPPED, [(step + torch.rand(1, device="cuda")).item() for step in range(1, 5)]]


@pytest.mark.real_gpu("cuDNN")
def test_seeding_leaves_an_rnns_dropout_alone_and_repeats_all_other_draws():
    from launcher.job.seeding import seed_all

    device, lstm = torch.device("cuda", 0), nn.LSTM(1, 8, num_layers=2, dropout=0.5).cuda()
    lstm(inputs := torch.ones(3, 4, 1, device=device))
    torch.cuda.default_generators[0].manual_seed(7)
    expected = torch.rand(5, device=device)
    lstm(inputs)
    seed_all(7, device)
    lstm(inputs)  # rebuilding its state would draw a seed
    assert torch.cuda.initial_seed() == 7
    after_rnn = torch.cuda.default_generators[0].get_offset()
    seed_all(7, device)
    assert after_rnn == 0 and torch.equal(torch.rand(5, device=device), expected)


def test_validation_and_logged_means_equal_those_on_the_cpu(tmp_path, gpus):
    settings = ADAMW | {"log.every_steps": 3}
    runs = (
        train(tmp_path / "gpu", Census, settings, gpus),
        train(tmp_path / "cpu", Census, settings | {"train.device": "cpu"}),
    )
    on_gpu, on_cpu = (json.loads((run / "results.json").read_text()) for run in runs)
    assert on_gpu == pytest.approx(on_cpu, rel=1e-5)
    for key in ("train/loss", "train/sample"):
        on_gpu, on_cpu = (column(run, key) for run in runs)
        assert len(on_cpu) == 3 and on_gpu == pytest.approx(on_cpu, rel=1e-5)


def test_a_step_that_is_not_finite_is_skipped_on_the_device(run, orders):
    orders.give("step-1", "nan")
    train(run, OneGroup, ADAMW | EVERY_STEP | {"train.steps": 4})
    torch.testing.assert_close(checkpoint_of(run, 2)["model"], checkpoint_of(run, 1)["model"], rtol=0, atol=0)
    assert sum(line.get("train/skipped_steps", 0) for line in metrics(run)) == 1
    assert all(value.isfinite().all() for value in last_checkpoint(run)["model"].values())


@pytest.mark.slow
def test_a_gpu_run_goes_on_on_the_cpu(run):
    make_run(run, {"resources.gpus": 1, "callbacks": [{"name": f"{EXTRAS}:StopAt", "steps": [5]}]}, TOY)
    with pytest.raises(SystemExit):
        launcher.Trainer(run)()
    launcher.resume(run, procs=1)
    assert attempts(run) == [(0, 5, "signal"), (5, 12, "completed")]
    assert "device cpu" in (run / "logs" / "rank-0.log").read_text()


class Centred(Line):
    """Keeps a running centre on its device, as DINO does, and a count on the CPU. The centre differs by rank."""

    def __init__(self, params):
        super().__init__(params)
        self.kept = {"centres": [], "count": torch.zeros(())}

    def forward(self, batch):
        if self.training:
            centres = self.kept["centres"] or [batch[0][:1]]
            assert (centres[0].device, self.kept["count"].device.type) == (self.weight.device, "cpu")
            self.kept = {"centres": [0.5 * (centres[0] + batch[0][:1])], "count": self.kept["count"] + 1}
        return Output({"fit": (self.weight - self.kept["centres"][0]).square().mean()})

    def get_extra_state(self):
        return self.kept

    def set_extra_state(self, state):
        self.kept = state


class Summing(Callback):
    total = None

    def on_step_end(self):
        weight = self.job.weight.detach()
        assert self.total is None or self.total.device == weight.device
        self.total = weight.clone() if self.total is None else self.total + weight

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


def test_tensors_in_extra_state_and_in_a_callback_come_back_on_their_ranks_device(tmp_path, gpus):
    assert_resumes_exactly(tmp_path, Centred, {"callbacks": [{"name": named(Summing)}]}, gpus)


def loop_with_a_dict():
    rank = int(os.environ["RANK"])
    torch.cuda.set_device(device := torch.device("cuda", rank))
    dist.init_process_group("nccl", device_id=device)
    stats = {"same": torch.zeros(2, device=device), "own": [torch.zeros(2, device=device)], "count": torch.zeros(())}
    variable = torch.zeros(2, device=device)
    for step in launcher.Session(stats=stats).steps(4):
        stats.update(same=stats["same"] + 1, own=[stats["own"][0] + rank], count=stats["count"] + 1)
        variable = variable + rank + 1
        if step == 1:
            term()
    dist.destroy_process_group()
    return [
        (str(each.device), each.sum().item()) for each in (stats["same"], stats["own"][0], stats["count"], variable)
    ]


@pytest.mark.two_gpus
def test_tensors_in_a_sessions_dict_and_variables_come_back_on_their_ranks_device(run):
    assert attempt_on(2, new_run(run), loop_with_a_dict) == [STOPPED] * 2
    expected = [
        [(f"cuda:{rank}", 8), (f"cuda:{rank}", 8 * rank), ("cpu", 4), (f"cuda:{rank}", 8 * rank + 8)] for rank in (0, 1)
    ]
    assert attempt_on(2, run, loop_with_a_dict) == expected


class Growing(Line):
    """Its hook names no device, as its constructor does not."""

    def before_step(self):
        if self.progress.step == 2:
            self.extra = nn.Sequential(nn.Linear(1, 2), nn.BatchNorm1d(2))

    def forward(self, batch):
        output = super().forward(batch)
        if hasattr(self, "extra"):
            output.losses["extra"] = (self.extra(batch[0][:, None]) - 1).square().mean()
        return output


def test_a_module_that_a_hook_makes_goes_to_the_device(tmp_path, gpus):
    run = assert_resumes_exactly(tmp_path, Growing, ADAMW, gpus, stop=4)
    assert weights(run)["extra.1.bias"].ne(0).all()


def test_a_trainer_that_fails_leaves_no_process_group_behind(run, orders):
    orders.give("step-2", "raise")
    with pytest.raises(ValueError, match="the toy broke"):
        train(run, OneGroup)
    assert not dist.is_initialized()


def test_deterministic_mode_is_on_when_nccl_chooses_its_algorithms(run, standin):
    train(run, Line, EXACT, ranks=2)
    assert [event.what for event in standin.events("group")] == ["deterministic=True"] * 2


def arithmetic():
    return [torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32]


class Arithmetic(Line):
    def forward(self, batch):
        output = super().forward(batch)
        output.metrics |= dict(zip(("products", "convolutions"), map(float, arithmetic()), strict=True))
        return output


@pytest.mark.parametrize("tf32", [None, True, False])
def test_tf32_is_as_in_a_plain_loop_unless_the_config_says(run, tf32):
    expected = arithmetic() if tf32 is None else [tf32, tf32]
    train(run, Arithmetic, {} if tf32 is None else {"train.tf32": tf32})
    assert [column(run, f"train/{name}")[-1] for name in ("products", "convolutions")] == expected


@pytest.mark.parametrize(
    ("error", "is_the_nodes"),
    [("an illegal memory access was encountered", False), ("uncorrectable ECC error encountered", True)],
)
def test_only_a_fault_of_the_card_counts_against_the_node(run, orders, error, is_the_nodes):
    orders.give("step-2", "raise", text=f"CUDA error: {error}")
    with pytest.raises(ValueError, match=error):
        train(run, OneGroup)
    [record] = (run / "events").glob("attempt-*.rank-0.jsonl")
    assert json.loads(record.read_text().splitlines()[-1])["hardware"] == is_the_nodes
